// Rows of a packed table, as floats: a row's codes become bytes in cache, and then weights.
#include "kernels.h"
#include "panel.h"
#include "rotation.h"
#include "threads.h"

namespace qsubclass {
namespace {

constexpr int64_t kValuesPerTask = 1 << 15;

thread_local Scratch row_scratch;

// The row's k unsigned codes, at the front of room for whole steps.
void read_codes(const Lookup& p, const Geometry& shape, int64_t row, char* codes) {
  if (p.layout == Layout::int8) {
    const char* from = static_cast<const char*>(p.table.codes) + row * p.k;
    int64_t k = 0;
    for (; k + int64_t(sizeof(Words)) <= p.k; k += sizeof(Words))
      store(codes + k, load<Words>(from + k) ^ 0x80808080u);
    for (; k < shape.steps * kStep; ++k) codes[k] = k < p.k ? from[k] ^ 0x80 : 0;
    return;
  }
  const uint32_t* lines = static_cast<const uint32_t*>(p.table.codes) +
                          row / kBlock * shape.steps * p.bits * kBlock + row % kBlock;
  with_bits(p.bits, [&](auto width) {
    constexpr int kBits = decltype(width)::value;
    for (int64_t step = 0; step < shape.steps; ++step, lines += kBits * kBlock, codes += kStep)
      QS_UNROLLED (int q = 0; q < kQuads; ++q)
        store(codes + 4 * q, quad<kBits, uint32_t>(lines, q));
  });
}

template <Dtype dtype>
void write_row(const Lookup& p, const Geometry& shape, int64_t row, const char* codes, char* y) {
  const bool int8 = p.layout == Layout::int8;
  const auto* zeros = static_cast<const uint8_t*>(p.table.zeros);
  const Dtype scale_dtype = p.table.scale_dtype;
  for (int64_t group = 0; group < shape.groups; ++group) {
    const int64_t at = int8 ? row : (row / kBlock * shape.groups + group) * kBlock + row % kBlock;
    const char* stored = static_cast<const char*>(p.table.scales) + at * size_of(scale_dtype);
    const Words bits = splat(scale_dtype == Dtype::float32 ? load<uint32_t>(stored)
                                                           : load<uint16_t>(stored) * 0x10001u);
    const Floats scale = load_floats(&bits, scale_dtype);
    const uint32_t zero = zeros ? zeros[at] ^ (int8 ? 0x80 : 0) : 1 << (p.bits - 1);
    const int64_t begin = group * shape.group_size, end = begin + shape.length(group);
    for (int64_t k = begin; k < end; k += kLanes)
      store_some(y + k * size_of(dtype), dtype, end - k,
                 to_floats(load_uint8(codes + k) - zero) * scale);
  }
}

// The same for a number type, as floats with room for whole vectors.
void write_typed_row(const Lookup& p, const Geometry& shape, int64_t row, const char* codes,
                     float* y) {
  const NumberType& type = *p.type;
  const int lane = row % kLanes;
  const BlockGrids grids(type, p.table.scales, p.k, shape.groups, row / kBlock);
  grids.each(row % kBlock - lane, [&](int64_t group, BlockGrids::Grid grid) {
    const float scale = grid.scale[lane], offset = grid.offset[lane];
    for (int64_t k = shape.begin(group); k < shape.end(group); k += kLanes) {
      const Words q = load_uint8(codes + k);
      const Floats levels = p.bits <= 4 ? gather_of_16(type.levels, q) : gather(type.levels, q);
      store(y + k, levels * scale - offset);
    }
  });
}

void write_wide_row(const Lookup& p, const Geometry& shape, int64_t row, const char* codes,
                    float* values, char* y) {
  if (p.type) write_typed_row(p, shape, row, codes, values);
  else write_row<Dtype::float32>(p, shape, row, codes, reinterpret_cast<char*>(values));
  if (p.rotation.block) restore(p.rotation, p.k, values);
  for (int64_t k = 0; k < p.k; k += kLanes)
    store_some(y + k * size_of(p.dtype), p.dtype, p.k - k, load<Floats>(values + k));
}

}  // namespace

void lookup(const Lookup& p, const ThreadPool& pool) {
  const Geometry shape(p.k, p.group_size, kind_of(p.bits, p.type).halves);
  const int64_t batch = ceil_div(kValuesPerTask, p.k), tasks = ceil_div(p.count, batch);
  share(pool, tasks, tasks, [&](auto next) {
    const auto room = row_scratch.take({shape.steps * kStep, shape.steps * kStep * 4});
    char* codes = room[0];
    for (int64_t task; (task = next()) >= 0;)
      for (int64_t i = task * batch; i < std::min(p.count, (task + 1) * batch); ++i) {
        read_codes(p, shape, p.rows[i], codes);
        char* y = static_cast<char*>(p.y) + i * p.k * size_of(p.dtype);
        if (p.type || p.rotation.block)
          write_wide_row(p, shape, p.rows[i], codes, reinterpret_cast<float*>(room[1]), y);
        else with_dtype(p.dtype, [&](auto dtype) { write_row<dtype()>(p, shape, p.rows[i], codes, y); });
      }
  });
}

}  // namespace qsubclass
