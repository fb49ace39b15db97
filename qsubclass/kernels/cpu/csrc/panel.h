// The one form of weights that the arithmetic reads.
//
// A block is 16 outputs; a line is one 32-bit word of each, 64 bytes. Along k a block is a run of
// steps: 32 codes an output, in `bits` lines. A step is read as 8 quads, a quad being the codes
// of 4 consecutive k, one in each byte of a word. A panel is up to 4 blocks over all of k.
// The blocked layout stores exactly this; decoders.h makes it from the other layouts.
#pragma once

#include <algorithm>

#include "levels.h"

namespace qsubclass {

constexpr int kBlock = 16, kPanel = 64, kStep = 32, kQuads = 8;

// How k is cut into groups and steps. Every group starts a new step, or with `halves`, a new half.
struct Geometry {
  int64_t k, group_size, groups;
  int64_t stride;  // from one group's first place to the next one's
  int64_t steps;

  Geometry(int64_t k, int64_t group_size, bool halves = false)
      : k(k),
        group_size(group_size),
        groups(ceil_div(k, group_size)),
        stride(halves ? kStep / 2 : round_up(group_size, kStep)),
        steps(ceil_div(begin(groups - 1) + length(groups - 1), kStep)) {}

  int64_t length(int64_t group) const { return std::min(group_size, k - group * group_size); }
  // The places of a group, with its padding.
  int64_t begin(int64_t group) const { return group * stride; }
  int64_t end(int64_t group) const { return std::min(steps * kStep, begin(group + 1)); }
  bool has_gaps() const { return groups > 1 && group_size != stride; }
};

struct Panel {
  const uint32_t* codes;  // [blocks, steps, bits, 16]
  const char* scales;     // [blocks, groups, 16]
  const uint8_t* zeros;   // [blocks, groups, 16]; null when every zero is `center`
  Dtype scale_dtype;
  int center;
  int64_t blocks;
  const float* offsets = nullptr;  // [blocks, groups, 16], taken off each weight
  const NumberType* type = nullptr;
  ByteTable table = {};
};

// One vector of outputs of a panel. Columns past the last block repeat it, and are thrown away.
struct Columns {
  const uint32_t* codes;
  int64_t grid;  // index of the first group's scales and zeros

  QS_INLINE Columns(const Panel& panel, const Geometry& shape, int bits, int first) {
    const int64_t block = std::min<int64_t>(first / kBlock, panel.blocks - 1);
    codes = panel.codes + block * shape.steps * bits * kBlock + first % kBlock;
    grid = block * shape.groups * kBlock + first % kBlock;
  }

  QS_INLINE Floats scales(const Panel& panel, int64_t group) const {
    const Dtype dtype = panel.scale_dtype;
    return load_floats(panel.scales + (grid + group * kBlock) * size_of(dtype), dtype);
  }
  QS_INLINE Words zeros(const Panel& panel, int64_t group) const {
    return load_uint8(panel.zeros + grid + group * kBlock);
  }
  QS_INLINE Floats offsets(const Panel& panel, int64_t group) const {
    return load<Floats>(panel.offsets + grid + group * kBlock);
  }
};

template <class Body>
QS_INLINE void with_bits(int bits, const Body& body) {
  if (bits == 8) body(std::integral_constant<int, 8>{});
  else with_constant<2, 6>(bits, body);
}

// Quad `index` of a step. Three bits are stored as a 2-bit step, then a line of top bits.
// At 5 and 6 bits each line holds one quad whole, which a single mask frees, and the bits that
// the lines have to spare are a stream of the other quads.
template <int Bits, class Lanes = Words>
QS_INLINE Lanes quad(const uint32_t* step, int index) {
  if constexpr (Bits == 3) {
    const Lanes top = load<Lanes>(step + 2 * kBlock);
    return quad<2, Lanes>(step, index) |
           ((index < 2 ? top << (2 - index) : top >> (index - 2)) & 0x04040404u);
  } else if constexpr (Bits == 5 || Bits == 6) {
    constexpr int kSpare = 8 - Bits;
    constexpr uint32_t kCode = (1u << Bits) - 1, kPiece = (1u << kSpare) - 1;
    if (index < Bits) return load<Lanes>(step + index * kBlock) & kCode * 0x01010101u;
    Lanes codes = {};
    QS_UNROLLED (int line = 0; line < Bits; ++line) {
      const int start = line * kSpare - (index - Bits) * Bits;  // of the line's piece, in the code
      if (start <= -kSpare || start >= Bits) continue;
      const uint32_t mask = (start < 0 ? kPiece >> -start : kPiece << start) & kCode;
      codes |= load<Lanes>(step + line * kBlock) >> (Bits - start) & mask * 0x01010101u;
    }
    return codes;
  } else {
    constexpr int kFields = 8 / Bits;
    constexpr uint32_t kMask = ((1u << Bits) - 1) * 0x01010101u;
    return load<Lanes>(step + index / kFields * kBlock) >> (index % kFields * Bits) & kMask;
  }
}

// The same quad as the unsigned bytes that its codes stand for.
template <class C>
QS_INLINE Words quad_bytes(const ByteTable& table, const uint32_t* step, int index) {
  const Words codes = quad<C::kBits>(step, index);
  if constexpr (C::kTable) return table.at<C::kBits>(codes);
  else return codes;
}

}  // namespace qsubclass
