#include "schedule.h"

namespace megatron {

namespace {

// The height of a tile, if one thread's share of all the work equals that many rows.
Index tile_rows(Index share, int threads) {
  constexpr Index kMostTasks = 4;   // For each thread. More even out better, but each packs B again,
  constexpr Index kGoodRows = 128;  // which takes as long as multiplying some rows by it.
  constexpr Index kLeastRows = 24;
  Index tasks = threads > 1 ? kMostTasks : 1;
  while (tasks > 1 && share / tasks < kGoodRows) tasks /= 2;
  return std::clamp(ceil_div(share, tasks), kLeastRows, kTileRows);
}

}  // namespace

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
  constexpr Index kStrips = 12;  // A whole number of register tiles on every instruction set.
  Index work = 0;
  for (const Shape& shape : shapes) work += shape.rows * ceil_div(shape.columns, kTileColumns) * shape.depth;

  std::vector<Tile> tiles;
  for (Index product = 0; product < Index(shapes.size()); ++product) {
    const auto [rows, columns, depth] = shapes[product];
    const Index parts = ceil_div(rows, tile_rows(ceil_div(work, depth * threads), threads));
    const Index strips = ceil_div(rows, kStrips);
    for (Index part = 0; part < parts; ++part) {
      const Index row = part * strips / parts * kStrips;
      const Index end = std::min(rows, (part + 1) * strips / parts * kStrips);
      for (Index column = 0; column < columns; column += kTileColumns)
        tiles.push_back({product, row, column, end - row, std::min(kTileColumns, columns - column)});
    }
  }
  const auto cost = [&](const Tile& tile) { return tile.rows * tile.columns * shapes[tile.product].depth; };
  std::stable_sort(tiles.begin(), tiles.end(),
                   [&](const Tile& a, const Tile& b) { return cost(a) > cost(b); });
  return tiles;
}

}  // namespace megatron
