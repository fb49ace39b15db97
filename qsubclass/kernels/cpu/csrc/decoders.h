// One decoder a layout. Each turns up to 64 outputs of a weight into a Panel, in scratch memory
// that stays in cache. Codes stay packed: a decoder only moves words. It may leave the 32 codes of
// a step in any order, since x is then read in that order too.
#pragma once

#include <array>

#include "panel.h"

namespace qsubclass {

typedef uint32_t Four __attribute__((vector_size(16)));
using Order = std::array<uint8_t, kStep>;

struct PanelBuffers {
  uint32_t* codes;
  char* scales;
  uint8_t* zeros;
  float* offsets;
  uint32_t* spare;  // k / 4 + 8 lines
};

// The outputs [first, first + count) of a weight, and where their panel goes.
struct Source : PanelBuffers {
  const Problem& problem;
  const Weight& weight;
  const Geometry& shape;
  int64_t first, count;

  int64_t blocks() const { return ceil_div(count, kBlock); }
  // Outputs past the end repeat the last, so that no decoder reads outside its arrays.
  int64_t output(int64_t column) const { return first + std::min(column, count - 1); }
  uint32_t* lines(int64_t column, int bits) const {
    return codes + column / kBlock * shape.steps * bits * kBlock + column % kBlock;
  }
  Panel panel(int center) const {
    return {codes, scales, weight.zeros ? zeros : nullptr, weight.scale_dtype, center, blocks()};
  }
};

struct Decoder {
  Panel (*decode)(const Source&);
  int bits;  // of the panel
  bool reorders;
  Order order;  // position in a step -> k
};

QS_INLINE void transpose(Four (&v)[4]) {
  const Four a = QS_SHUFFLE(v[0], v[1], 0, 4, 1, 5), b = QS_SHUFFLE(v[0], v[1], 2, 6, 3, 7);
  const Four c = QS_SHUFFLE(v[2], v[3], 0, 4, 1, 5), d = QS_SHUFFLE(v[2], v[3], 2, 6, 3, 7);
  v[0] = QS_SHUFFLE(a, c, 0, 1, 4, 5), v[1] = QS_SHUFFLE(a, c, 2, 3, 6, 7);
  v[2] = QS_SHUFFLE(b, d, 0, 1, 4, 5), v[3] = QS_SHUFFLE(b, d, 2, 3, 6, 7);
}

// Loads four words from each of four places `stride` words apart; v[i] gets the word i of each.
QS_INLINE void load_transposed(const uint32_t* from, int64_t stride, Four (&v)[4]) {
  QS_UNROLLED (int i = 0; i < 4; ++i) v[i] = load<Four>(from + i * stride);
  transpose(v);
}

// to[group, column] = value(group, output), for the panel's scales or zeros.
template <class T, class Value>
void gather(const Source& source, T* to, Value value) {
  const int64_t groups = source.shape.groups, blocks = source.blocks();
  for (int64_t column = 0; column < blocks * kBlock; column += kBlock) {
    int64_t outputs[kBlock];
    for (int i = 0; i < kBlock; ++i) outputs[i] = source.output(column + i);
    for (int64_t group = 0; group < groups; ++group, to += kBlock)
      QS_UNROLLED (int i = 0; i < kBlock; ++i) to[i] = value(group, outputs[i]);
  }
}

template <class Index>
void gather_scales(const Source& source, Index index) {
  const auto copy = [&](auto* to) {
    const auto* from = static_cast<decltype(to)>(const_cast<void*>(source.weight.scales));
    gather(source, to, [=](int64_t group, int64_t n) { return from[index(group, n)]; });
  };
  if (source.weight.scale_dtype == Dtype::float32) copy(reinterpret_cast<float*>(source.scales));
  else copy(reinterpret_cast<uint16_t*>(source.scales));
}

// Transposes a block of a row-major weight into `count` lines, padding rows with zero bytes.
inline void interleave_rows(const Source& source, int64_t column, int64_t row_bytes, uint32_t flip,
                            int64_t count, uint32_t* lines) {
  for (int lane = 0; lane < kBlock; lane += 4) {
    const char* rows[4];
    for (int i = 0; i < 4; ++i)
      rows[i] = static_cast<const char*>(source.weight.codes) +
                source.output(column + lane + i) * row_bytes;
    Four v[4];
    int64_t word = 0;
    for (; 4 * word + 16 <= row_bytes; word += 4) {
      prefetch(rows[0], 8 * row_bytes + 16 * word);  // the four rows after next, front to back
      QS_UNROLLED (int i = 0; i < 4; ++i) v[i] = load<Four>(rows[i] + 4 * word) ^ flip;
      transpose(v);
      QS_UNROLLED (int i = 0; i < 4; ++i) store(lines + (word + i) * kBlock + lane, v[i]);
    }
    for (; word < count; ++word)
      for (int i = 0; i < 4; ++i) {
        uint32_t value = 0;
        if (4 * word < row_bytes)
          std::memcpy(&value, rows[i] + 4 * word, std::min<int64_t>(4, row_bytes - 4 * word));
        lines[word * kBlock + lane + i] = value ^ flip;
      }
  }
}

inline Panel decode_blocked(const Source& source) {
  const Weight& weight = source.weight;
  const int bits = source.problem.bits;
  const int64_t grid = source.first * source.shape.groups;
  return {static_cast<const uint32_t*>(weight.codes) + source.first * source.shape.steps * bits,
          static_cast<const char*>(weight.scales) + grid * size_of(weight.scale_dtype),
          weight.zeros ? static_cast<const uint8_t*>(weight.zeros) + grid : nullptr,
          weight.scale_dtype,
          1 << (bits - 1),
          source.blocks()};
}

// A number type's codes are read where they lie. Its scales and offsets become floats.
inline Panel decode_typed(const Source& source) {
  const NumberType& type = *source.problem.type;
  const int64_t k = source.shape.k, groups = source.shape.groups, first = source.first / kBlock;
  const int64_t block_bytes = kBlock * type.row_bytes(k, groups);
  const bool has_offsets = type.has_offsets || type.code == ScaleCode::shifted;
  const float unit = type.unit;
  for (int64_t block = 0; block < source.blocks(); ++block) {
    const BlockGrids grids(type, source.weight.scales, k, groups, first + block);
    for (int lane = 0; lane < kBlock; lane += kLanes) {
      float* scales = reinterpret_cast<float*>(source.scales) + block * groups * kBlock + lane;
      float* offsets = source.offsets + block * groups * kBlock + lane;
      grids.each(lane, [=](int64_t group, BlockGrids::Grid grid) {
        store(scales + group * kBlock, grid.scale * unit);
        if (has_offsets) store(offsets + group * kBlock, grid.offset);
      });
    }
  }
  const int64_t next = (first + source.blocks()) * block_bytes;
  for (int64_t i = 0; i < source.blocks() * block_bytes; i += kLineBytes)
    prefetch(source.weight.scales, next + i);
  const uint32_t* codes = static_cast<const uint32_t*>(source.weight.codes);
  return {codes + source.first * source.shape.steps * type.bits,
          source.scales,
          nullptr,
          Dtype::float32,
          type.center,
          source.blocks(),
          has_offsets ? source.offsets : nullptr,
          &type,
          ByteTable(type.bytes)};
}

// Puts a panel's codes through their table once, for all the rows that will meet them.
inline Panel spell_out(Panel panel, Kind kind, const Geometry& shape, uint32_t* to) {
  const uint32_t* from = std::exchange(panel.codes, to);
  const ByteTable table = panel.table;
  with_codes(kind, [&](auto codes) {
    using C = decltype(codes);
    if constexpr (C::kTable && !C::kHalves)
      for (int64_t step = 0; step < panel.blocks * shape.steps; ++step) {
        QS_UNROLLED (int q = 0; q < kQuads; ++q)
          QS_UNROLLED (int lane = 0; lane < kBlock; lane += kLanes)
            store(to + q * kBlock + lane, quad_bytes<C>(table, from + lane, q));
        from += C::kBits * kBlock, to += kQuads * kBlock;
      }
  });
  return panel;
}

// Scales and zeros stored [n, groups].
inline Panel row_major_grid(const Source& source, uint8_t flip) {
  const auto index = [groups = source.shape.groups](int64_t group, int64_t n) {
    return n * groups + group;
  };
  gather_scales(source, index);
  if (const auto* zeros = static_cast<const uint8_t*>(source.weight.zeros))
    gather(source, source.zeros,
           [=](int64_t group, int64_t n) { return zeros[index(group, n)] ^ flip; });
  return source.panel(1 << (source.problem.bits - 1));
}

inline Panel decode_int8(const Source& source) {
  for (int64_t column = 0; column < source.count; column += kBlock)
    interleave_rows(source, column, source.shape.k, 0x80808080u, source.shape.steps * 8,
                    source.lines(column, 8));
  return row_major_grid(source, 0x80);
}

// Plain rows whose words are whole quads of one group.
inline Panel decode_plain(const Source& source) {
  const int bits = source.problem.bits;
  for (int64_t column = 0; column < source.count; column += kBlock)
    interleave_rows(source, column, 4 * ceil_div(source.shape.k * bits, 32), 0,
                    source.shape.steps * bits, source.lines(column, bits));
  return row_major_grid(source, 0);
}

// Any other plain rows (3, 5 or 6 bits, or groups that end inside a step), cut out code by code.
template <int PanelBits>
Panel decode_plain_fields(const Source& source) {
  const Geometry shape = source.shape;
  const int bits = source.problem.bits;
  const int64_t words = ceil_div(shape.k * bits, 32);
  constexpr int kPerWord = 32 / PanelBits;
  for (int64_t column = 0; column < source.count; column += kBlock) {
    interleave_rows(source, column, 4 * words, 0, words + 1, source.spare);
    for (int lane = 0; lane < kBlock; lane += kLanes) {
      const uint32_t* from = source.spare + lane;
      uint32_t* to = source.lines(column + lane, PanelBits);
      for (int64_t group = 0; group < shape.groups; ++group) {
        const int64_t length = shape.length(group);
        uint64_t bit = group * shape.group_size * bits;
        for (int64_t k = 0; k < round_up(length, kStep); k += kPerWord, to += kBlock) {
          Words word = {};
          QS_UNROLLED (int i = 0; i < kPerWord; ++i, bit += bits) {
            if (k + i >= length) break;
            Words code = load<Words>(from + bit / 32 * kBlock) >> int(bit % 32);
            if (bit % 32 + bits > 32)
              code |= load<Words>(from + (bit / 32 + 1) * kBlock) << int(32 - bit % 32);
            word |= (code & ((1u << bits) - 1)) << (i % 4 * 8 + i / 4 * PanelBits);
          }
          store(to, word);
        }
      }
    }
  }
  return row_major_grid(source, 0);
}

// Codes are [n / 8, chunks, 8 outputs, 4 lines, Steps], where Steps = inner_k_tiles / 2.
template <int Steps>
Panel decode_tiled(const Source& source) {
  const int64_t padded_n = round_up(source.weight.n, 8), steps = source.shape.steps;
  const int64_t tile_words = source.problem.padded_k;
  for (int64_t column = 0; column < source.blocks() * kBlock; column += 8) {
    const uint32_t* from =
        static_cast<const uint32_t*>(source.weight.codes) + source.output(column) / 8 * tile_words;
    uint32_t* to = source.lines(column, 4);
    for (int64_t step = 0; step < steps; step += Steps, from += 32 * Steps)
      QS_UNROLLED (int piece = 0; piece < 2 * Steps; ++piece) {
        const int half = piece % 2, word = piece / 2 * 4;
        prefetch(from, 2048 + piece * kLineBytes);
        Four v[4];
        load_transposed(from + half * 16 * Steps + word, 4 * Steps, v);
        QS_UNROLLED (int i = 0; i < 4; ++i) {
          const int64_t its_step = step + (word + i) % Steps;
          if (its_step < steps)
            store(to + (its_step * 4 + (word + i) / Steps) * kBlock + 4 * half, v[i]);
        }
      }
  }
  gather_scales(source, [=](int64_t group, int64_t n) { return 2 * (group * padded_n + n); });
  if (const auto* zeros = static_cast<const uint8_t*>(source.weight.zeros))
    gather(source, source.zeros,
           [=](int64_t group, int64_t n) { return zeros[group * padded_n + n]; });
  return source.panel(8);
}

// Marlin's two orders of columns. Each is its own inverse.
constexpr int64_t grouped_order(int64_t n) { return (n & ~63) | (n & 7) << 3 | (n >> 3 & 7); }
constexpr int64_t single_order(int64_t n) { return (n & ~30) | (n & 6) << 2 | (n >> 2 & 6); }

// A tile of 16 k by 64 outputs is [8 outputs, 4 pairs of k, Bits words], each word serving other
// outputs: 8 apart at 8 bits; at 4 bits 16 apart, with its odd bytes for the output 8 further on.
template <int Bits>
Panel decode_marlin(const Source& source) {
  const int64_t padded_n = round_up(source.weight.n, kPanel), row_words = padded_n * Bits / 2;
  const int64_t rows = 2 * source.shape.steps, block_words = source.shape.steps * Bits * kBlock;
  const uint32_t* codes =
      static_cast<const uint32_t*>(source.weight.codes) + source.first * Bits / 2;
  uint32_t* to = source.codes;
  for (int64_t row = 0; row < rows; ++row, to += Bits / 2 * kBlock) {
    const uint32_t* tile = codes + row * row_words;
    QS_UNROLLED (int i = 0; i < 2 * Bits; ++i) prefetch(tile, 6 * 4 * row_words + i * kLineBytes);
    for (int lane = 0; lane < 8; lane += 4)
      QS_UNROLLED (int line = 0; line < Bits / 2; ++line) {
        Four a[4], b[4];
        load_transposed(tile + lane * 4 * Bits + 8 * line, 4 * Bits, a);
        load_transposed(tile + lane * 4 * Bits + 8 * line + 4, 4 * Bits, b);
        uint32_t* at = to + line * kBlock + lane;
        QS_UNROLLED (int i = 0; i < 4; ++i) {
          if constexpr (Bits == 4) {
            store(at + i * block_words, (a[i] & 0x00ff00ffu) | (b[i] << 8 & 0xff00ff00u));
            store(at + i * block_words + 8, (a[i] >> 8 & 0x00ff00ffu) | (b[i] & 0xff00ff00u));
          } else {
            store(at + i / 2 * block_words + i % 2 * 8, a[i]);
            store(at + (2 + i / 2) * block_words + i % 2 * 8, b[i]);
          }
        }
      }
  }
  if (source.problem.single_group)
    gather_scales(source, [](int64_t, int64_t n) { return single_order(n); });
  else
    gather_scales(source,
                  [=](int64_t group, int64_t n) { return group * padded_n + grouped_order(n); });
  if (const auto* zeros = static_cast<const uint32_t*>(source.weight.zeros))
    gather(source, source.zeros, [=](int64_t group, int64_t n) {
      const uint64_t j = grouped_order(n);
      return zeros[(group * padded_n + j) / 8] >> 4 * (j % 8 / 2 + j % 2 * 4) & 15;
    });
  return source.panel(1 << (Bits - 1));
}

// k_of(line, byte, field) tells which k of its step a decoder leaves in each place.
template <class Position>
Decoder reordering(Panel (*decode)(const Source&), int bits, Position k_of) {
  Decoder decoder = {decode, bits, true, {}};
  const int fields = 8 / bits;
  for (int i = 0; i < kStep; ++i) decoder.order[i] = k_of(i / 4 / fields, i % 4, i / 4 % fields);
  return decoder;
}

inline Decoder choose_decoder(const Problem& problem, const Geometry& shape) {
  const int bits = problem.bits;
  switch (problem.layout) {
    case Layout::blocked:
      return {problem.type ? decode_typed : decode_blocked, bits, false, {}};
    case Layout::int8:
      return {decode_int8, 8, false, {}};
    case Layout::tiled: {
      const int tiles = problem.inner_k_tiles;
      const auto decode = tiles == 2   ? decode_tiled<1>
                          : tiles == 4 ? decode_tiled<2>
                                       : decode_tiled<4>;
      return reordering(decode, 4, [](int line, int byte, int field) {
        return 2 * line + 16 * (byte % 2) + byte / 2 + 8 * field;
      });
    }
    case Layout::marlin:
      if (bits == 8)
        return reordering(decode_marlin<8>, 8, [](int line, int byte, int) {
          return 16 * (line / 4) + 2 * (line % 4) + 8 * (byte % 2) + byte / 2;
        });
      return reordering(decode_marlin<4>, 4, [](int line, int byte, int field) {
        return 16 * (line / 2) + 4 * (line % 2) + 2 * (byte % 2) + byte / 2 + 8 * field;
      });
    case Layout::plain:
      break;
  }
  if (bits == 8) return {shape.has_gaps() ? decode_plain_fields<8> : decode_plain, 8, false, {}};
  if (bits > 4) return {decode_plain_fields<8>, 8, false, {}};
  if (bits == 3 || shape.has_gaps()) return {decode_plain_fields<4>, 4, false, {}};
  return reordering(decode_plain, bits, [=](int line, int byte, int field) {
    return (32 * line + 8 * byte) / bits + field;
  });
}

}  // namespace qsubclass
