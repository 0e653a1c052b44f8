// The Python module; megatron/_cpu_kernels.pyi has its signatures. The caller has checked the tensors' shapes
// and strides. Python's own C API is as short here as pybind11, whose headers would double the build time.
#include <Python.h>
#include <sys/mman.h>

#include <stdexcept>
#include <tuple>
#include <type_traits>

#include "bfloat16.h"
#include "experts.h"
#include "operations.h"
#include "schedule.h"

namespace megatron {
namespace {

// Those that this CPU can run, fastest first.
std::vector<const Kernels*> supported() {
  std::vector<const Kernels*> found;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl"))
      found.push_back(&kAvx512);
    found.push_back(&kAvx2);
  }
#endif
  found.push_back(&kBaseline);
  return found;
}

// Null if this CPU cannot run them.
const Kernels* kernels_named(PyObject* text) {
  const char* name = PyUnicode_AsUTF8(text);
  if (!name) return nullptr;
  const std::vector<const Kernels*> all = supported();
  for (const Kernels* kernels : all) {
    if (std::strcmp(name, kernels->name) == 0) return kernels;
  }
  return with_bfloat16_gemm(name, *all.front());
}

// One Python argument, which becomes whatever it is read into. A struct arrives as a tuple of its fields.
struct Argument {
  PyObject* object;

  template <class... Fields>
  void unpack(Fields&... fields) const {
    if (!PyTuple_Check(object) || PyTuple_GET_SIZE(object) != sizeof...(fields))
      throw std::invalid_argument("expected a tuple of another length");
    Py_ssize_t i = 0;
    ((Argument{PyTuple_GET_ITEM(object, i++)}.read(fields), check()), ...);
  }

  static void check() {
    if (PyErr_Occurred()) throw std::invalid_argument("");
  }

  template <class Number>
  void read(Number& number) const {
    if constexpr (std::is_floating_point_v<Number>) {
      number = PyFloat_AsDouble(object);
    } else {
      number = Number(PyLong_AsLongLong(object));
    }
  }

  // A tensor, or None.
  template <class T>
  void read(T*& pointer) const {
    PyObject* address = object == Py_None ? nullptr : PyObject_CallMethod(object, "data_ptr", nullptr);
    pointer = address ? static_cast<T*>(PyLong_AsVoidPtr(address)) : nullptr;
    Py_XDECREF(address);
  }

  void read(const Kernels*& chosen) const {
    chosen = kernels_named(object);
    if (!chosen) throw std::invalid_argument("this CPU cannot run that instruction set");
  }

  void read(Machine& x) const { unpack(x.kernels, x.threads, x.workspace); }
  void read(Matrix& x) const { unpack(x.data, x.dtype, x.stride); }
  void read(Heads& x) const { unpack(x.data, x.dtype, x.strides[0], x.strides[1], x.strides[2]); }
  void read(Product& x) const { unpack(x.form, x.a, x.b, x.c, x.m, x.n, x.k, x.accumulate); }
  void read(Sizes& x) const { unpack(x.tokens, x.slots, x.experts, x.hidden, x.ffn, x.gated); }
  void read(Weights& x) const { unpack(x.w1, x.w2, x.b1, x.b2); }
  void read(Activation& x) const { unpack(x.function, x.offset, x.limit); }
  void read(Layer& x) const {
    unpack(x.sizes, x.activation, x.input, x.probs, x.weights, x.pair, x.ends, x.pre);
  }
  void read(Dropout& x) const { unpack(x.rows, x.columns, x.threshold, x.kept); }
  void read(Rotation& x) const { unpack(x.angles, x.pairs, x.interleaved, x.gain, x.backwards); }
  void read(AttentionGradients& x) const { unpack(x.output, x.query, x.key, x.value); }
  void read(Attention& x) const {
    unpack(x.batch, x.heads, x.queries, x.key_size, x.groups, x.keys, x.value_size, x.parts, x.scale, x.query,
           x.key, x.value, x.output, x.peaks, x.shares, x.firsts, x.ends, x.range_stride, x.hidden,
           x.hidden_stride, x.dropout);
  }
  void read(Adam& x) const {
    unpack(x.grad_factor, x.mean_rate, x.beta2, x.square_rate, x.decay, x.step_size, x.root_factor, x.eps,
           x.clears_grad);
  }
};

struct WithoutGil {
  PyThreadState* state = PyEval_SaveThread();
  ~WithoutGil() { PyEval_RestoreThread(state); }
};

template <class Result, class... Parameters>
PyObject* call(Result (*function)(Parameters...), PyObject* arguments) try {
  std::tuple<std::decay_t<Parameters>...> values;
  std::apply([&](auto&... each) { Argument{arguments}.unpack(each...); }, values);
  const auto run = [&] { return WithoutGil(), std::apply(function, values); };
  if constexpr (std::is_void_v<Result>) {
    run();
    Py_RETURN_NONE;
  } else {
    return PyLong_FromLongLong(run());
  }
} catch (const std::exception& error) {
  return PyErr_Occurred() ? nullptr : PyErr_Format(PyExc_RuntimeError, "%s", error.what());
}

template <auto Function>
PyMethodDef method(const char* name) {
  return {name, [](PyObject*, PyObject* arguments) { return call(Function, arguments); }, METH_VARARGS,
          nullptr};
}

PyObject* instruction_sets(PyObject*, PyObject*) {
  const std::vector<const Kernels*> all = supported();
  PyObject* names = PyList_New(all.size());
  for (size_t i = 0; names && i < all.size(); ++i)
    PyList_SetItem(names, i, PyUnicode_FromString(all[i]->name));
  return names;
}

PyObject* can_run(PyObject*, PyObject* name) {
  const bool is_found = kernels_named(name);
  return PyErr_Occurred() ? nullptr : PyBool_FromLong(is_found);
}

// Advice only, so a system without huge pages is no error.
void prefer_huge_pages([[maybe_unused]] char* data, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  constexpr Index kPage = 2 << 20;
  const Index address = reinterpret_cast<Index>(data);
  const Index first = ceil_div(address, kPage) * kPage, end = (address + bytes) / kPage * kPage;
  if (first < end) madvise(data + (first - address), end - first, MADV_HUGEPAGE);
#endif
}

int interface_number() { return 5; }  // Python refuses a module left over from other sources.

bool has_bfloat16() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

bool is_amd() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

PyMethodDef methods[] = {
    {"can_run", can_run, METH_O, nullptr},
    {"instruction_sets", instruction_sets, METH_NOARGS, nullptr},
    method<interface_number>("interface"),
    method<prefer_huge_pages>("prefer_huge_pages"),
    method<workspace_floats>("experts_workspace"),
    method<sort_by_expert>("plan"),
    method<experts_forward>("experts"),
    method<experts_backward>("experts_backward"),
    method<has_bfloat16>("has_bfloat16"),
    method<is_amd>("is_amd"),
    method<multiply_workspace>("multiply_workspace"),
    method<multiply>("multiply"),
    method<softmax>("softmax"),
    method<attention_workspace>("attention_workspace"),
    method<attention>("attention"),
    method<attention_backward>("attention_backward"),
    method<rms_norm>("rms_norm"),
    method<rms_norm_backward>("rms_norm_backward"),
    method<rotate_workspace>("rotate_workspace"),
    method<rotate>("rotate"),
    method<dropout>("dropout"),
    method<symmetric>("symmetric"),
    method<top_k>("top_k"),
    method<sum_of_squares>("sum_of_squares"),
    method<adamw>("adamw"),
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_cpu_kernels", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace megatron

PyMODINIT_FUNC PyInit__cpu_kernels() { return PyModuleDef_Init(&megatron::definition); }
