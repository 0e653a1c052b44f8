// The Python module; megatron/_cpu_kernels.pyi has its signatures. Tensors arrive as addresses: the caller
// owns them, has checked their shapes and has made them contiguous. With only integers to pass, Python's own
// C API is as short as pybind11, whose headers would double the build time.
#include <Python.h>
#include <sys/mman.h>

#include <exception>

#include "experts.h"
#include "parallel.h"
#include "schedule.h"

namespace megatron {
namespace {

using Integer = long long;  // Format "L"; also holds addresses.

template <class T>
T* pointer(Integer address) {
  return reinterpret_cast<T*>(address);
}

Matrix matrix(Integer address, Index columns, Dtype dtype = Dtype::float32) {
  return {pointer<char>(address), dtype, columns};
}

Weights weights(const Integer (&at)[4], const Sizes& s, Dtype dtype) {
  return {matrix(at[0], s.hidden, dtype), matrix(at[1], s.ffn, dtype), matrix(at[2], s.width(), dtype),
          matrix(at[3], s.hidden, dtype)};
}

// Those that this CPU can run, fastest first.
std::vector<const Kernels*> supported() {
  std::vector<const Kernels*> found;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f")) found.push_back(&kAvx512);
    found.push_back(&kAvx2);
  }
#endif
  found.push_back(&kBaseline);
  return found;
}

// Converters for the format "O&". They return 0 once they have set an exception.

int to_sizes(PyObject* tuple, Sizes* sizes) {
  Integer tokens, slots, experts, hidden, ffn;
  int gated;
  if (!PyArg_ParseTuple(tuple, "LLLLLp", &tokens, &slots, &experts, &hidden, &ffn, &gated)) return 0;
  *sizes = {tokens, slots, experts, hidden, ffn, gated != 0};
  return 1;
}

int to_layer(PyObject* tuple, Layer* layer) {
  Sizes s;
  int function, type;
  Integer input, probs, w[4], pair, ends, pre;
  if (!PyArg_ParseTuple(tuple, "O&ii(LLLLLLLLL)", to_sizes, &s, &function, &type, &input, &probs, w, w + 1,
                        w + 2, w + 3, &pair, &ends, &pre)) {
    return 0;
  }
  const Dtype dtype = Dtype(type);
  *layer = {s,
            Function(function),
            matrix(input, s.hidden, dtype),
            pointer<float>(probs),
            weights(w, s, dtype),
            pointer<Index>(pair),
            pointer<Index>(ends),
            matrix(pre, s.width(), dtype)};
  return 1;
}

int to_machine(PyObject* tuple, Machine* machine) {
  const char* isa;
  int threads;
  Integer workspace;
  if (!PyArg_ParseTuple(tuple, "siL", &isa, &threads, &workspace)) return 0;
  for (const Kernels* kernels : supported()) {
    *machine = {kernels, threads, pointer<float>(workspace)};
    if (std::strcmp(isa, kernels->name) == 0) return 1;
  }
  PyErr_Format(PyExc_ValueError, "this CPU cannot run %s", isa);
  return 0;
}

template <class Work>
PyObject* without_gil(const Work& work) {
  PyThreadState* state = PyEval_SaveThread();
  try {
    work();
  } catch (const std::exception& error) {
    PyEval_RestoreThread(state);
    return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
  }
  PyEval_RestoreThread(state);
  Py_RETURN_NONE;
}

PyObject* instruction_sets(PyObject*, PyObject*) {
  const std::vector<const Kernels*> all = supported();
  PyObject* names = PyList_New(all.size());
  for (size_t i = 0; names && i < all.size(); ++i)
    PyList_SetItem(names, i, PyUnicode_FromString(all[i]->name));
  return names;
}

PyObject* workspace_size(PyObject*, PyObject* args) {
  Sizes sizes;
  int threads;
  if (!PyArg_ParseTuple(args, "O&i", to_sizes, &sizes, &threads)) return nullptr;
  return PyLong_FromLongLong(workspace_floats(sizes, threads));
}

PyObject* plan(PyObject*, PyObject* args) {
  Integer ids, pairs, experts, pair, ends;
  if (!PyArg_ParseTuple(args, "LLLLL", &ids, &pairs, &experts, &pair, &ends)) return nullptr;
  return without_gil([&] {
    sort_by_expert(pointer<Index>(ids), pairs, experts, pointer<Index>(pair), pointer<Index>(ends));
  });
}

PyObject* forward(PyObject*, PyObject* args) {
  Layer layer;
  Machine machine;
  Integer output;
  if (!PyArg_ParseTuple(args, "O&O&L", to_layer, &layer, to_machine, &machine, &output)) return nullptr;
  return without_gil([&] { experts_forward(layer, matrix(output, layer.sizes.hidden), machine); });
}

PyObject* backward(PyObject*, PyObject* args) {
  Layer layer;
  Machine machine;
  Integer d_output, d_input, d_probs, d[4];
  if (!PyArg_ParseTuple(args, "O&O&(LLLLLLL)", to_layer, &layer, to_machine, &machine, &d_output, &d_input,
                        &d_probs, d, d + 1, d + 2, d + 3)) {
    return nullptr;
  }
  const Sizes& s = layer.sizes;
  return without_gil([&] {
    experts_backward(layer, matrix(d_output, s.hidden, layer.input.dtype), matrix(d_input, s.hidden),
                     pointer<float>(d_probs), weights(d, s, Dtype::float32), machine);
  });
}

void softmax_rows(Matrix logits, Index rows, float* sums, const Machine& machine) {
  const Index columns = logits.stride, share = ceil_div(Index{1} << 17, columns);
  const bool in_place = logits.dtype == Dtype::float32;
  parallel_for(ceil_div(rows, share), machine.threads, [&](Index task, Index, int worker) {
    for (Index row = task * share; row < std::min(rows, (task + 1) * share); ++row) {
      float* values = in_place ? logits.floats(row) : machine.workspace + worker * columns;
      machine.kernels->read(logits.at(row), logits.dtype, columns, values);
      machine.kernels->softmax(values, columns, sums + 2 * row);
      if (!in_place) machine.kernels->write(values, columns, logits.at(row), logits.dtype);
    }
  });
}

PyObject* softmax(PyObject*, PyObject* args) {
  Machine machine;
  Integer logits, rows, columns, sums;
  int dtype;
  if (!PyArg_ParseTuple(args, "O&LiLLL", to_machine, &machine, &logits, &dtype, &rows, &columns, &sums))
    return nullptr;
  return without_gil(
      [&] { softmax_rows(matrix(logits, columns, Dtype(dtype)), rows, pointer<float>(sums), machine); });
}

// Advice only, so a system without huge pages is no error.
PyObject* prefer_huge_pages(PyObject*, PyObject* args) {
  Integer address, bytes;
  if (!PyArg_ParseTuple(args, "LL", &address, &bytes)) return nullptr;
#ifdef MADV_HUGEPAGE
  constexpr Integer kPage = 2 << 20;
  const Integer first = ceil_div(address, kPage) * kPage, end = (address + bytes) / kPage * kPage;
  if (first < end) madvise(pointer<void>(first), end - first, MADV_HUGEPAGE);
#endif
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, nullptr},
    {"workspace_size", workspace_size, METH_VARARGS, nullptr},
    {"plan", plan, METH_VARARGS, nullptr},
    {"forward", forward, METH_VARARGS, nullptr},
    {"backward", backward, METH_VARARGS, nullptr},
    {"softmax", softmax, METH_VARARGS, nullptr},
    {"prefer_huge_pages", prefer_huge_pages, METH_VARARGS, nullptr},
    {},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_cpu_kernels", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace megatron

PyMODINIT_FUNC PyInit__cpu_kernels() { return PyModuleDef_Init(&megatron::definition); }
