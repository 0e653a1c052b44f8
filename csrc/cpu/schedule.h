// How the experts' work is cut up: pairs into rows, rows into waves, matrices into tiles.
#pragma once

#include <vector>

#include "kernels.h"

namespace megatron {

// Sorts the (token, slot) pairs that name one of the experts, by expert and otherwise in order. Row r is then
// pair[r], and ends[e] is one past the last row of expert e.
void sort_by_expert(const Index* expert_ids, Index pairs, Index experts, Index* pair, Index* ends);

// Consecutive rows of one expert.
struct Span {
  Index expert;
  Index first;  // Counted from the start of the wave.
  Index rows;
};

// Consecutive rows that go through the layer together. Only one wave's intermediate results exist at a time.
struct Wave {
  Index first = 0;
  Index rows = 0;
  std::vector<Span> spans;
};

// One or more waves of at most `capacity` rows. Only an expert with more rows than that is split.
std::vector<Wave> cut_into_waves(const Index* ends, Index experts, Index capacity);

struct Shape {
  Index rows, columns, depth;
};

// A rectangle of one of several products' results: one task.
struct Tile {
  Index product;
  Index row, column, rows, columns;
};

// Tiles that cover the results, costliest first. They are as tall as leaves every thread several.
std::vector<Tile> cut_into_tiles(const std::vector<Shape>& shapes, int threads);

}  // namespace megatron
