// The two index loops that numpy cannot express. Token positions are 64-bit throughout.

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <vector>

namespace py = pybind11;

namespace {

template <typename T>
using Array = py::array_t<T, py::array::c_style>;

// Row j locates token j * step of the joined sequences as (place in `order`, offset in that sequence).
// A row past the end locates the last token, which closes a partial sample.
template <typename Index>
Array<Index> sample_starts(const Array<int32_t>& lengths, const Array<Index>& order, int64_t step,
                           int64_t samples) {
  if (order.size() == 0 || step < 1 || samples < 0) throw std::invalid_argument("nothing to index");
  Array<Index> result(std::vector<py::ssize_t>{static_cast<py::ssize_t>(samples + 1), 2});
  Index* rows = result.mutable_data();
  const int32_t* length_of = lengths.data();
  const Index* ids = order.data();
  const int64_t sequences = lengths.size(), places = order.size();
  {
    py::gil_scoped_release released;
    int64_t row = 0, begin = 0, length = 0;
    for (int64_t place = 0; place < places && row <= samples; ++place, begin += length) {
      if (ids[place] < 0 || ids[place] >= sequences) throw std::out_of_range("no such sequence");
      length = length_of[ids[place]];
      for (; row <= samples && row * step < begin + length; ++row) {
        rows[2 * row] = static_cast<Index>(place);
        rows[2 * row + 1] = static_cast<Index>(row * step - begin);
      }
    }
    for (; row <= samples; ++row) {
      rows[2 * row] = static_cast<Index>(places - 1);
      rows[2 * row + 1] = static_cast<Index>(length - 1);
    }
  }
  return result;
}

// Each position goes to the member furthest behind its weight, the first on a tie, among those that have
// given fewer items than their limit. Returns each position's member and that member's item number.
py::tuple blend_order(const Array<double>& weights, const Array<int64_t>& limits, int64_t size) {
  if (weights.size() != limits.size()) throw std::invalid_argument("one limit per weight");
  Array<int32_t> members(size);
  Array<int64_t> items(size);
  int32_t* member_at = members.mutable_data();
  int64_t* item_at = items.mutable_data();
  const double* weight = weights.data();
  const int64_t* limit = limits.data();
  const int32_t count = static_cast<int32_t>(weights.size());
  {
    py::gil_scoped_release released;
    std::vector<int64_t> taken(count);
    for (int64_t position = 0; position < size; ++position) {
      int32_t best = -1;
      double best_lag = 0;
      for (int32_t member = 0; member < count; ++member) {
        // Volatile forbids a fused multiply-add, which would break ties differently on some processors.
        const volatile double due = weight[member] * static_cast<double>(std::max<int64_t>(position, 1));
        const double lag = due - static_cast<double>(taken[member]);
        if (taken[member] < limit[member] && (best < 0 || lag > best_lag)) {
          best = member;
          best_lag = lag;
        }
      }
      if (best < 0) throw std::invalid_argument("the limits add up to less than the size");
      member_at[position] = best;
      item_at[position] = taken[best]++;
    }
  }
  return py::make_tuple(members, items);
}

}  // namespace

PYBIND11_MODULE(_dataset_index, module) {
  module.def("sample_starts", &sample_starts<int32_t>);
  module.def("sample_starts", &sample_starts<int64_t>);
  module.def("blend_order", &blend_order);
}
