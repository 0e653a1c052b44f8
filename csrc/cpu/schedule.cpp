#include "schedule.h"

namespace megatron {

namespace {

constexpr Index kStrips = 12;     // A whole number of register tiles on every instruction set.
constexpr Index kGoodRows = 128;  // Each tile packs B again, which takes as long as multiplying some rows by it.

// The height of a tile, if one thread's share of all the work equals that many rows.
Index tile_rows(Index share, int threads) {
  constexpr Index kLeastRows = 24;
  const Index tasks = threads > 1 && share >= 2 * kGoodRows ? 2 : 1;
  return std::clamp(ceil_div(share, tasks), kLeastRows, kTileRows);
}

// Each thread's last tile becomes two, so that the threads finish together.
void halve_the_last(std::vector<Tile>& tiles, int threads) {
  const Index count = tiles.size();
  for (Index i = std::max<Index>(count - threads, 0); i < count; ++i) {
    if (tiles[i].rows < 2 * kGoodRows) continue;
    Tile lower = tiles[i];
    tiles[i].rows = ceil_div(lower.rows, 2 * kStrips) * kStrips;
    lower.row += tiles[i].rows, lower.rows -= tiles[i].rows;
    tiles.push_back(lower);
  }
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
  const auto is_costlier = [&](const Tile& a, const Tile& b) { return cost(a) > cost(b); };
  std::stable_sort(tiles.begin(), tiles.end(), is_costlier);
  if (threads > 1) halve_the_last(tiles, threads);
  return tiles;
}

}  // namespace megatron
