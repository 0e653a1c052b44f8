// The two index loops that numpy cannot express. Token positions are 64-bit throughout.

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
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

// Members of equal weight and limit, which take turns in the order of their numbers.
struct Peers {
  double weight;
  int64_t limit;
  std::vector<int32_t> members;
  size_t turn = 0;
  int64_t taken = 0;  // by the member whose turn it is

  bool is_open() const { return taken < limit; }

  double lag(int64_t position) const {
    // Volatile forbids a fused multiply-add, which would break ties differently on some processors.
    const volatile double due = weight * static_cast<double>(std::max<int64_t>(position, 1));
    return due - static_cast<double>(taken);
  }
};

std::vector<Peers> peers_of(const double* weights, const int64_t* limits, int32_t count) {
  std::map<std::pair<double, int64_t>, std::vector<int32_t>> alike;
  for (int32_t member = 0; member < count; ++member) alike[{weights[member], limits[member]}].push_back(member);
  std::vector<Peers> all;
  for (auto& [key, members] : alike) all.push_back({key.first, key.second, std::move(members)});
  return all;
}

// Lists those that can win one of the `window` positions from `first` on. A lag falls only by winning, so one
// of the `window` furthest behind keeps at least its present lag, and whoever cannot reach that never wins.
void find_contenders(std::vector<Peers>& all, int64_t first, int64_t window, std::vector<double>& lags,
                     std::vector<Peers*>& contenders) {
  lags.clear();
  for (const Peers& peers : all) {
    if (peers.is_open()) lags.push_back(peers.lag(first));
  }
  double bar = -std::numeric_limits<double>::infinity();
  if (static_cast<int64_t>(lags.size()) > window) {
    std::nth_element(lags.begin(), lags.begin() + window - 1, lags.end(), std::greater<>());
    bar = lags[window - 1];
  }
  contenders.clear();
  for (Peers& peers : all) {
    if (peers.is_open() && peers.lag(first + window - 1) >= bar) contenders.push_back(&peers);
  }
}

Peers& furthest_behind(const std::vector<Peers*>& contenders, int64_t position) {
  Peers* best = nullptr;
  double best_lag = 0;
  for (Peers* peers : contenders) {
    const double lag = peers->lag(position);
    if (!peers->is_open() || (best && lag < best_lag)) continue;
    if (!best || lag > best_lag || peers->members[peers->turn] < best->members[best->turn]) {
      best = peers;
      best_lag = lag;
    }
  }
  if (!best) throw std::invalid_argument("the limits add up to less than the size");
  return *best;
}

// Each position goes to the member furthest behind its weight, the first on a tie, among those that have
// given fewer items than their limit. Returns each position's member, that member's item number, and how
// many items each member gives.
py::tuple blend_order(const Array<double>& weights, const Array<int64_t>& limits, int64_t size) {
  if (weights.size() != limits.size()) throw std::invalid_argument("one limit per weight");
  Array<int32_t> members(size);
  Array<int64_t> items(size), counts(weights.size());
  int32_t* member_at = members.mutable_data();
  int64_t* item_at = items.mutable_data();
  int64_t* count_of = counts.mutable_data();
  std::fill_n(count_of, counts.size(), 0);
  std::vector<Peers> all = peers_of(weights.data(), limits.data(), static_cast<int32_t>(weights.size()));
  {
    py::gil_scoped_release released;
    const int64_t window = 16 + 2 * static_cast<int64_t>(std::sqrt(all.size()));
    std::vector<double> lags;
    std::vector<Peers*> contenders;
    for (int64_t position = 0; position < size; ++position) {
      if (position % window == 0) find_contenders(all, position, window, lags, contenders);
      Peers& winner = furthest_behind(contenders, position);
      member_at[position] = winner.members[winner.turn];
      item_at[position] = count_of[member_at[position]]++;
      if (++winner.turn == winner.members.size()) {
        winner.turn = 0;
        ++winner.taken;
      }
    }
  }
  return py::make_tuple(members, items, counts);
}

}  // namespace

PYBIND11_MODULE(_dataset_index, module) {
  module.def("sample_starts", &sample_starts<int32_t>);
  module.def("sample_starts", &sample_starts<int64_t>);
  module.def("blend_order", &blend_order);
}
