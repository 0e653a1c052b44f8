"""Triton's interpreter spends most of its time on things that change no value. This spares it them."""

import sys
from dataclasses import replace
from functools import cache


@cache
def skip_idle_work():
    import triton.language as tl
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    # It builds a test for overflow around each integer operation, and evaluates it only when debugging.
    builder.options = replace(builder.options, sanitize_overflow=False)
    _patch_the_language_once(interpreter)
    interpreter._get_np_dtype = _by_type(interpreter._get_np_dtype)
    tl.block_type.to_ir = _by_type(tl.block_type.to_ir)
    _describe_each_type_once(tl)


def _by_type(function):
    """For a function whose result follows from its first argument, a type of Triton's."""
    results = {}

    def remembering(dtype, *rest):
        if dtype.name not in results:
            results[dtype.name] = function(dtype, *rest)
        return results[dtype.name]

    return remembering


def _describe_each_type_once(tl):
    """Each operation would work out its result's type and shape anew."""
    initialize, with_element = tl.tensor.__init__, tl.block_type.with_element_ty
    blocks = {}

    @_by_type
    def fields_of(dtype):
        blank = object.__new__(tl.tensor)
        initialize(blank, None, dtype)
        return vars(blank)

    def initialize_from_fields(tensor, handle, type):
        vars(tensor).update(fields_of(type), handle=handle, type=type)

    def with_element_ty(block, element):
        key = block.name, element.name
        if key not in blocks:
            blocks[key] = with_element(block, element)
        return blocks[key]

    tl.tensor.__init__, tl.block_type.with_element_ty = initialize_from_fields, with_element_ty


def _patch_the_language_once(interpreter):
    """Each call from one kernel function to another would patch all of `triton.language` again."""
    patch_language, patched = interpreter._patch_lang, set()

    def patch_unless_patched(function):
        is_nested = sys._getframe(1).f_locals["self"].__class__ is interpreter.InterpretedFunction
        if is_nested and function.__module__ in patched:
            return None
        if not is_nested:
            patched.clear()
        patched.add(function.__module__)
        return patch_language(function)

    interpreter._patch_lang = patch_unless_patched
