// Attention over a cache, for any number of queries.
//
// The queries of the heads that share a key head are the rows of two small matrix products, so
// keys and values are read once for a chunk of rows. Positions are cut into fixed spans. Each span
// gives a row a Partial, the softmax within that span, and a row's partials are merged in order.
// A query's result therefore has the same bits whatever other queries and threads there are.
// The exception is an int8 cache, which a few rows multiply where it lies.
#include <cmath>

#include "attention_rows.h"
#include "kernels.h"
#include "simd.h"
#include "threads.h"

namespace qsubclass {
namespace {

constexpr int kSpan = 128, kChunk = 16 * kFloatRows;
constexpr int kDirectRows = 4;
constexpr int64_t kTasksPerThread = 8, kValuesPerThread = 1 << 13, kPartialBytes = 8 << 20;

thread_local Scratch partial_scratch, task_scratch;

// e^x for x <= 0, to about 1e-7. Gives 0 below -87, and NaN for NaN.
QS_INLINE Floats exp_of_negative(Floats x) {
  constexpr float kTerms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
  const Floats rounded = x * 1.44269504f + 0x1.8p23f;  // its low bits are the power of two
  const Floats whole = rounded - 0x1.8p23f;
  const Floats rest = x - whole * 0.693359375f + whole * 2.12194440e-4f;  // ln 2, in two parts
  Floats series = splat(1.f / 5040);
  QS_UNROLLED (int i = 0; i < 7; ++i) series = series * rest + kTerms[i];
  return x < -87.f ? Floats{} : series * (Floats)(((Words)rounded + 127) << 23);
}

QS_INLINE bool any(Ints flags) { return lane_sum((Words)flags); }

// One row's softmax over some positions. It is followed by the values, weighted by e^(score - top).
struct alignas(sizeof(Floats)) Partial {
  float top, sum;  // the largest score, and the sum of e^(score - top), which is 0 for no positions

  float* values() { return reinterpret_cast<float*>(this + 1); }

  // Never inlined, so that it rounds alike wherever it is called.
  __attribute__((noinline)) void merge(Partial& next, int64_t width) {
    if (next.sum == 0) return;
    if (sum == 0) return void(std::memcpy(this, &next, sizeof next + width * 4));
    const float factor = exp_of_negative(splat(-std::abs(top - next.top)))[0];
    const float mine = top < next.top ? factor : 1, theirs = top < next.top ? 1 : factor;
    top = std::max(top, next.top), sum = sum * mine + next.sum * theirs;
    for (int64_t d = 0; d < width; d += kLanes)
      store(values() + d,
            load<Floats>(values() + d) * mine + load<Floats>(next.values() + d) * theirs);
  }
};

// Turns dot products into e^(score - top), in place. `count` is a multiple of kLanes.
void exponentiate(float* scores, const float* mask, int count, float scale, Partial& partial) {
  Floats tops = splat(-INFINITY), sums = {};
  for (int i = 0; i < count; i += kLanes) {
    const Floats added = load<Floats>(mask + i);
    const Floats score = added == -INFINITY ? added : load<Floats>(scores + i) * scale + added;
    store(scores + i, score);
    tops = tops > score ? tops : score;
  }
  const float top = float_max(tops), shift = top == -INFINITY ? 0 : top;
  for (int i = 0; i < count; i += kLanes) {
    const Floats weights = exp_of_negative(load<Floats>(scores + i) - shift);
    store(scores + i, weights);
    sums += weights;
  }
  partial = {top, float_sum(sums)};
}

// c[Rows, kColumns] = a[Rows, depth] @ b[depth, kColumns]. b's stride is in bytes.
template <int Rows, Dtype Type>
void tile(const float* a, int64_t a_stride, const char* b, int64_t b_stride, int64_t depth,
          float* c, int64_t c_stride, Prefetcher& shared_ahead) {
  Prefetcher ahead = shared_ahead;
  Floats sums[Rows][kTileVectors] = {};
#pragma GCC unroll 2
  for (int64_t i = 0; i < depth; ++i, b += b_stride) {
    ahead.advance();
    Floats line[kTileVectors];
    QS_UNROLLED (int v = 0; v < kTileVectors; ++v)
      line[v] = load_floats(b + v * kLanes * size_of(Type), Type);
    QS_UNROLLED (int m = 0; m < Rows; ++m)
      QS_UNROLLED (int v = 0; v < kTileVectors; ++v) sums[m][v] += line[v] * a[m * a_stride + i];
  }
  shared_ahead = ahead;
  QS_UNROLLED (int m = 0; m < Rows; ++m)
    QS_UNROLLED (int v = 0; v < kTileVectors; ++v) store(c + m * c_stride + v * kLanes, sums[m][v]);
}

auto tile_for(int rows, Dtype dtype) {
  decltype(&tile<1, Dtype::float32>) chosen;
  with_constant<1, kFloatRows>(std::min(rows, kFloatRows), [&](auto height) {
    with_dtype(dtype, [&](auto type) { chosen = tile<decltype(height)::value, type()>; });
  });
  return chosen;
}

class Attending {
 public:
  Attending(const Attention& problem, int threads)
      : a_(problem),
        group_(a_.heads / a_.key_heads),
        rows_(group_ * a_.queries),
        chunks_(ceil_div(rows_, kChunk)),
        key_width_(round_up(a_.head_size, kLanes)),
        width_(round_up(a_.value_size, kColumns)),
        pitch_(sizeof(Partial) / 4 + width_),
        length_(unmasked_length()),
        spans_(ceil_div(length_, kSpan)) {
    // With too few chunks to share out, each span is a task, and the partials wait for the end.
    const int64_t bytes = a_.batch * a_.key_heads * spans_ * rows_ * pitch_ * 4;
    if (threads > 1 && spans_ > 1 && chunks_ == 1 && bytes <= kPartialBytes &&
        a_.batch * a_.key_heads < kTasksPerThread * threads)
      waiting_ = reinterpret_cast<float*>(partial_scratch.take({bytes})[0]);
  }

  void run(const ThreadPool& pool) const {
    const int64_t key_heads = a_.batch * a_.key_heads, each = waiting_ ? spans_ : chunks_;
    const int64_t threads = key_heads * a_.queries * length_ * a_.head_size / kValuesPerThread;
    share(pool, threads, key_heads * each, [this, each](auto next) {
      Chunk chunk = take_buffers();
      for (int64_t task; (task = next()) >= 0;) {
        if (waiting_) {
          select(chunk, task / each, 0);
          attend(chunk, task % each * kSpan, waiting_ + task * rows_ * pitch_);
        } else {
          select(chunk, task / each, each - 1 - task % each);  // if causal, the longest first
          attend_to_all(chunk);
        }
      }
    });
    for (int64_t head = 0; waiting_ && head < key_heads; ++head)
      for (int64_t row = 0; row < rows_; ++row) {
        Partial& total = partial(waiting_, head * spans_ * rows_ + row);
        for (int64_t span = 1; span < spans_; ++span)
          total.merge(partial(waiting_, (head * spans_ + span) * rows_ + row), width_);
        write(head, row, total);
      }
  }

 private:
  // Some rows of one key head, and a thread's memory. Row r is query r / group of head r % group.
  struct Chunk {
    float *queries, *masks, *scores, *panel, *partials, *totals;
    int64_t head = -1, first = 0;  // `head` counts key heads through the whole batch
    int rows = 0;
    const char* mask_rows[kChunk];
    const char* fetched = nullptr;  // the keys that the last span prefetched
  };

  Partial& partial(float* array, int64_t index) const {
    return *reinterpret_cast<Partial*>(array + index * pitch_);
  }

  static const char* at(const Strided& array, int64_t batch, int64_t head, int64_t position) {
    const int64_t offset =
        batch * array.strides[0] + head * array.strides[1] + position * array.strides[2];
    const int64_t size = array.boolean || array.scaled ? 1 : size_of(array.dtype);
    return static_cast<const char*>(array.data) + offset * size;
  }

  // What a mask's row adds to the scores from `position` on: -inf from `end` on.
  QS_INLINE Floats read_mask(const char* row, int64_t position, int64_t end) const {
    const Dtype dtype = a_.mask.dtype;
    if (position + kLanes <= end) {
      if (!row) return Floats{};
      if (!a_.mask.boolean) return load_floats(row + position * size_of(dtype), dtype);
      return load_uint8(row + position) == 0 ? splat(-INFINITY) : Floats{};
    }
    Floats added = {};
    if (row && !a_.mask.boolean && position < end)
      added = load_some(row + position * size_of(dtype), dtype, end - position);
    for (int i = 0; i < kLanes; ++i)
      if (position + i >= end || (a_.mask.boolean && !row[position + i])) added[i] = -INFINITY;
    return added;
  }

  // Positions from here on are masked for every query: the unused part of a static cache.
  int64_t unmasked_length() const {
    if (!a_.mask.data) return a_.positions;
    int64_t length = 0;
    for (int64_t batch = 0; batch < (a_.mask.strides[0] ? a_.batch : 1); ++batch)
      for (int64_t head = 0; head < (a_.mask.strides[1] ? a_.heads : 1); ++head)
        for (int64_t query = a_.queries - 1; query >= 0; --query) {
          const char* row = at(a_.mask, batch, head, query);
          for (int64_t end = a_.positions; end > length; end -= kLanes)
            if (any(read_mask(row, std::max<int64_t>(0, end - kLanes), end) != -INFINITY))
              length = end;
        }
    return length;
  }

  Chunk take_buffers() const {
    const int64_t row = 4 * std::min<int64_t>(rows_, kChunk);
    const auto arrays = task_scratch.take(
        {row * key_width_, row * kSpan, row * kSpan,
         std::max<int64_t>(key_width_, kSpan) * kColumns * 4, row * pitch_, row * pitch_});
    const auto floats = [&](int i) { return reinterpret_cast<float*>(arrays[i]); };
    return {floats(0), floats(1), floats(2), floats(3), floats(4), floats(5)};
  }

  void select(Chunk& chunk, int64_t head, int64_t index) const {
    if (chunk.head == head && chunk.first == index * kChunk) return;
    chunk.head = head, chunk.first = index * kChunk;
    chunk.rows = std::min<int64_t>(kChunk, rows_ - chunk.first);
    for (int r = 0; r < chunk.rows; ++r) {
      const int64_t batch = head / a_.key_heads, query = (chunk.first + r) / group_;
      const int64_t own = head % a_.key_heads * group_ + (chunk.first + r) % group_;
      const Rows from = {at(a_.query, batch, own, query), 0, a_.head_size, a_.query.dtype};
      for (int64_t d = 0; d < a_.head_size; d += kLanes)
        store(chunk.queries + r * key_width_ + d, from.read(0, d));
      chunk.mask_rows[r] = a_.mask.data ? at(a_.mask, batch, own, query) : nullptr;
    }
  }

  void attend_to_all(Chunk& chunk) const {
    for (int r = 0; r < chunk.rows; ++r) partial(chunk.totals, r).sum = 0;
    for (int64_t begin = 0; begin < length_; begin += kSpan) {
      attend(chunk, begin, chunk.partials);
      for (int r = 0; r < chunk.rows; ++r)
        partial(chunk.totals, r).merge(partial(chunk.partials, r), width_);
    }
    for (int r = 0; r < chunk.rows; ++r)
      write(chunk.head, chunk.first + r, partial(chunk.totals, r));
  }

  // Which of a span's positions matter.
  struct Visible {
    const float* masks[kChunk];
    int ends[kChunk / kFloatRows] = {}, end = 0;  // for each tile of rows, and for all of them
    Ints seen[kSpan / kLanes] = {};               // by any row

    bool has(int position) const { return seen[position / kLanes][position % kLanes]; }
  };

  void read_masks(const Chunk& chunk, int64_t begin, Visible& visible) const {
    for (int r = 0, end = 0; r < chunk.rows; ++r) {
      if (r && chunk.mask_rows[r] == chunk.mask_rows[r - 1]) {
        visible.masks[r] = visible.masks[r - 1];
      } else {
        float* mask = chunk.masks + r * kSpan;
        Ints ends = {};
        for (int i = 0; i < kSpan; i += kLanes) {
          const Floats added = begin + i < length_
                                   ? read_mask(chunk.mask_rows[r], begin + i, length_)
                                   : splat(-INFINITY);
          store(mask + i, added);
          visible.seen[i / kLanes] |= added != -INFINITY;
          ends = added != -INFINITY ? lane_numbers() + (i + 1) : ends;
        }
        visible.masks[r] = mask, end = lane_max(ends);
      }
      visible.ends[r / kFloatRows] = std::max(visible.ends[r / kFloatRows], end);
      visible.end = std::max(visible.end, end);
    }
  }

  Rows span_of(const Strided& array, int64_t size, int64_t head, int64_t begin) const {
    return {at(array, head / a_.key_heads, head % a_.key_heads, begin),
            array.strides[2] * (array.scaled ? 1 : size_of(array.dtype)), size, array.dtype,
            array.scaled};
  }

  // Walks the keys that this thread will most likely read next.
  Prefetcher next_keys(Chunk& chunk, int64_t begin, int64_t calls) const {
    const bool same_head = begin + kSpan < length_;
    const int64_t head = std::min(chunk.head + !same_head, a_.batch * a_.key_heads - 1);
    const int64_t next = same_head ? begin + kSpan : 0;
    const Rows keys = span_of(a_.key, a_.head_size, head, next);
    chunk.fetched = keys.base;
    return keys.prefetcher(std::min<int64_t>(kSpan, length_ - next), calls);
  }

  // Leaves each row's partial for the span that starts at `begin`.
  void attend(Chunk& chunk, int64_t begin, float* partials) const {
    Visible visible;
    read_masks(chunk, begin, visible);
    const Rows keys = span_of(a_.key, a_.head_size, chunk.head, begin);
    const Rows values = span_of(a_.value, a_.value_size, chunk.head, begin);
    const int rows = chunk.rows, end = visible.end, tiles = ceil_div(rows, kFloatRows);
    const char* panel = reinterpret_cast<const char*>(chunk.panel);

    for (int i = 0; i < end && keys.base != chunk.fetched; ++i)
      prefetch_range(keys.base + i * keys.stride, keys.bytes());
    if (keys.scaled && values.scaled && rows <= kDirectRows && (keys.size | values.size) % kLanes == 0)
      return attend_directly(chunk, begin, visible, partials);
    // The values are fetched while the keys are multiplied, and then the next span's keys.
    const int64_t calls = (tiles + kColumns / kLanes / 4.) * a_.head_size * ceil_div(end, kColumns);
    Prefetcher ahead = values.prefetcher(end, calls);
    for (int column = 0; column < end; column += kColumns) {
      keys.transpose_to(chunk.panel, column, end, ahead);
      for (int r = 0; r < rows; r += kFloatRows)
        if (column < visible.ends[r / kFloatRows])
          tile_for(rows - r, Dtype::float32)(chunk.queries + r * key_width_, key_width_, panel,
                                             kColumns * 4, a_.head_size,
                                             chunk.scores + r * kSpan + column, kSpan, ahead);
    }
    for (int r = 0; r < rows; ++r)
      exponentiate(chunk.scores + r * kSpan, visible.masks[r],
                   round_up(visible.ends[r / kFloatRows], kLanes), a_.scale, partial(partials, r));
    if (!end) return;

    // A masked value may hold anything, so a span with holes is copied, with zeros in them.
    Ints count = {};
    for (Ints seen : visible.seen) count -= seen;
    const bool in_place = !values.scaled && tiles <= 2 && int(lane_sum((Words)count)) == end;
    ahead = next_keys(chunk, begin, tiles * end * (width_ / kColumns));
    for (int64_t d = 0; d < width_; d += kColumns) {
      Rows from = {values.base + d * size_of(values.dtype), values.stride, kColumns, values.dtype};
      if (!in_place || d + kColumns > values.size) {
        for (int i = 0; i < end; ++i)
          QS_UNROLLED (int j = 0; j < kColumns; j += kLanes)
            store(chunk.panel + i * kColumns + j,
                  visible.has(i) ? values.read(i, d + j) : Floats{});
        from = {panel, kColumns * 4, kColumns, Dtype::float32};
      }
      for (int r = 0; r < rows; r += kFloatRows)
        tile_for(rows - r, from.dtype)(chunk.scores + r * kSpan, kSpan, from.base, from.stride,
                                       visible.ends[r / kFloatRows],
                                       partial(partials, r).values() + d, pitch_, ahead);
    }
  }

  // For so few rows, converting an int8 span for each costs less than transposing it once.
  void attend_directly(Chunk& chunk, int64_t begin, const Visible& visible, float* partials) const {
    const Rows keys = span_of(a_.key, a_.head_size, chunk.head, begin);
    const Rows values = span_of(a_.value, a_.value_size, chunk.head, begin);
    const int end = visible.end;
    for (int r = 0; r < chunk.rows; ++r) {
      float* scores = chunk.scores + r * kSpan;
      keys.dots(chunk.queries + r * key_width_, end, scores, values.prefetcher(end, 2 * end));
      exponentiate(scores, visible.masks[r], round_up(end, kLanes), a_.scale, partial(partials, r));
      Prefetcher ahead = next_keys(chunk, begin, 2 * end * ceil_div(values.size, 8 * kLanes));
      for (int64_t d = 0; d < values.size; d += 8 * kLanes)
        with_constant<1, 8>(std::min<int64_t>(8, (values.size - d) / kLanes), [&](auto vectors) {
          values.mix<vectors()>(scores, end, d, partial(partials, r).values(), ahead);
        });
    }
  }

  void write(int64_t head, int64_t row, Partial& total) const {
    const int64_t size = size_of(a_.query.dtype), width = a_.value_size;
    char* output = static_cast<char*>(a_.output) +
                   ((head * group_ + row % group_) * a_.queries + row / group_) * width * size;
    for (int64_t d = 0; d < width; d += kLanes)
      store_some(output + d * size, a_.query.dtype, width - d,
                 total.sum == 0 ? Floats{} : load<Floats>(total.values() + d) / total.sum);
  }

  const Attention a_;
  const int64_t group_, rows_, chunks_, key_width_, width_;
  const int64_t pitch_;  // floats from one Partial to the next
  const int64_t length_, spans_;
  float* waiting_ = nullptr;  // [batch * key_heads, spans, rows] partials
};

}  // namespace

void decode_attention(const Attention& problem, const ThreadPool& pool) {
  if (problem.batch && problem.heads && problem.queries && problem.value_size)
    Attending(problem, pool.threads).run(pool);
}

}  // namespace qsubclass
