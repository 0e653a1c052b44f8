#include "schedule.h"

namespace megatron {

void sort_by_expert(const Index* expert_ids, Index pairs, Index experts, Index* pair, Index* ends) {
  const auto valid = [&](Index i) { return expert_ids[i] >= 0 && expert_ids[i] < experts; };
  std::fill_n(ends, experts, 0);
  for (Index i = 0; i < pairs; ++i) {
    if (valid(i)) ++ends[expert_ids[i]];
  }
  Index rows = 0;
  for (Index expert = 0; expert < experts; ++expert) rows += std::exchange(ends[expert], rows);
  for (Index i = 0; i < pairs; ++i) {  // Moves each expert's start on to its end.
    if (valid(i)) pair[ends[expert_ids[i]]++] = i;
  }
}

std::vector<Wave> cut_into_waves(const Index* ends, Index experts, Index capacity) {
  std::vector<Wave> waves(1);
  Index row = 0;
  for (Index expert = 0; expert < experts; ++expert) {
    for (Index parts = ceil_div(ends[expert] - row, capacity); parts > 0; --parts) {
      const Index rows = ceil_div(ends[expert] - row, parts);
      if (waves.back().rows + rows > capacity) waves.push_back({row, 0, {}});
      Wave& wave = waves.back();
      wave.spans.push_back({expert, wave.rows, rows});
      wave.rows += rows;
      row += rows;
    }
  }
  return waves;
}

std::vector<Tile> cut_into_tiles(const std::vector<Shape>& shapes, int threads) {
  constexpr Index kTasksPerThread = 4;
  constexpr Index kStrips = 12;     // A whole number of register tiles on every instruction set.
  constexpr Index kLeastRows = 24;  // With fewer, packing B costs more than multiplying by it.
  Index work = 0;
  for (const Shape& shape : shapes) work += shape.rows * ceil_div(shape.columns, kTileColumns) * shape.depth;
  const Index task_work = threads > 1 ? work / (kTasksPerThread * threads) : work;

  std::vector<Tile> tiles;
  for (Index product = 0; product < Index(shapes.size()); ++product) {
    const auto [rows, columns, depth] = shapes[product];
    const Index parts = ceil_div(rows, std::clamp(task_work / depth, kLeastRows, kTileRows));
    const Index height = ceil_div(ceil_div(rows, parts), kStrips) * kStrips;
    for (Index row = 0; row < rows; row += height) {
      for (Index column = 0; column < columns; column += kTileColumns) {
        tiles.push_back(
            {product, row, column, std::min(height, rows - row), std::min(kTileColumns, columns - column)});
      }
    }
  }
  const auto cost = [&](const Tile& tile) { return tile.rows * tile.columns * shapes[tile.product].depth; };
  std::stable_sort(tiles.begin(), tiles.end(),
                   [&](const Tile& a, const Tile& b) { return cost(a) > cost(b); });
  return tiles;
}

}  // namespace megatron
