// Attention for one query a head, as in decoding with a static cache. Masked positions are never
// read, and a key head is read once for all its query heads.
//
// A task is one key head over one span of positions. For each query head it leaves a Partial, the
// softmax within that span; the partials are then combined.
#include <cmath>

#include "kernels.h"
#include "simd.h"
#include "threads.h"

namespace qsubclass {
namespace {

constexpr int64_t kWantedTasks = 32, kLeastSpan = 64, kValuesPerThread = 1 << 12;
constexpr int kTogether = 4;  // positions; divides kLanes

thread_local Scratch partial_scratch, task_scratch;

// e^x for x <= 0, to about 1e-7. Gives 0 below -87, and NaN for NaN.
QS_INLINE Floats exp_of_negative(Floats x) {
  const Ints power = round_to_ints((x > -87.f ? x : splat(-87.f)) * 1.44269504f);
  const Floats whole = to_floats((Words)power);
  const Floats rest = x - whole * 0.693359375f + whole * 2.12194440e-4f;  // ln 2, in two parts
  Floats series = splat(1.f);
  QS_UNROLLED (int term = 7; term > 0; --term) series = 1.f + series * (rest * (1.f / term));
  return x < -87.f ? Floats{} : series * (Floats)((Words)(power + 127) << 23);
}

float total(Floats lanes) {
  const auto add = [](Ints a, Ints b) { return (Ints)((Floats)a + (Floats)b); };
  const int32_t bits =
      fold<kLanes / 2>((Ints)lanes, add, std::make_integer_sequence<int, kLanes>{});
  return load<float>(&bits);
}

// Turns scores into e^(score - top), in place and a whole vector at a time. Returns their sum.
float exponentiate(float* scores, int64_t count, float& top) {
  std::fill(scores + count, scores + round_up(count, kLanes), -INFINITY);
  top = -INFINITY;
  for (int64_t i = 0; i < count; ++i) top = scores[i] > top ? scores[i] : top;
  Floats sums = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats weights = exp_of_negative(load<Floats>(scores + i) - (top == -INFINITY ? 0 : top));
    store(scores + i, weights);
    sums += weights;
  }
  return total(sums);
}

struct Partial {
  float top, sum;  // the largest score, and the sum of e^(score - top)
};

// The unmasked keys or values of a span. Past the end the last one repeats, with a weight of 0.
struct Rows {
  const char* base;
  int64_t stride;
  const int64_t* positions;
  int64_t count;

  QS_INLINE std::array<const char*, kTogether> from(int64_t first) const {
    std::array<const char*, kTogether> rows;
    QS_UNROLLED (int j = 0; j < kTogether; ++j)
      rows[j] = base + positions[std::min(first + j, count - 1)] * stride;
    return rows;
  }
  QS_INLINE void prefetch(int64_t first, int64_t bytes) const {
    for (const char* row : from(first)) prefetch_range(row, bytes);
  }
};

template <Dtype Type>
class Decoding {
 public:
  explicit Decoding(const Attention& problem)
      : a_(problem),

        group_(problem.heads / problem.key_heads),
        width_(round_up(problem.head_size, kLanes)),
        length_(unmasked_length()) {
    const int64_t spans = ceil_div(kWantedTasks, a_.batch * a_.key_heads);
    span_ = round_up(std::max(kLeastSpan, ceil_div(length_, spans)), kLanes);
    spans_ = ceil_div(length_, span_);
    const int64_t count = a_.batch * a_.heads * spans_;
    const auto [partials, outputs, factors] = partial_scratch.take(
        {count * int64_t(sizeof(Partial)), count * width_ * 4, round_up(spans_, kLanes) * 4});
    partials_ = reinterpret_cast<Partial*>(partials);
    outputs_ = reinterpret_cast<float*>(outputs);
    factors_ = reinterpret_cast<float*>(factors);
  }

  void run(const ThreadPool& pool) const {
    const int64_t key_heads = a_.batch * a_.key_heads;
    share(pool, key_heads * length_ * a_.head_size / kValuesPerThread, key_heads * spans_,
          [this](auto next) {
            for (int64_t task; (task = next()) >= 0;)
              attend(task / spans_ / a_.key_heads, task / spans_ % a_.key_heads, task % spans_);
          });
    for (int64_t head = 0; head < a_.batch * a_.heads; ++head) combine(head);
  }

 private:
  const char* row(const Strided& tensor, int64_t batch, int64_t head, int64_t position) const {
    const int64_t offset =
        batch * tensor.strides[0] + head * tensor.strides[1] + position * tensor.strides[2];
    return static_cast<const char*>(tensor.data) + offset * kSize;
  }

  QS_INLINE Floats read(const char* from, int64_t index, int64_t length) const {
    return load_some(from + index * kSize, Type, length - index);
  }

  // Positions from here on are masked for every query: the unused part of a static cache.
  int64_t unmasked_length() const {
    if (!a_.mask.data) return a_.positions;
    int64_t length = 0;
    for (int64_t batch = 0; batch < (a_.mask.strides[0] ? a_.batch : 1); ++batch)
      for (int64_t head = 0; head < (a_.mask.strides[1] ? a_.heads : 1); ++head)
        for (int64_t end = a_.positions; end > length; end -= kLanes) {
          const int64_t begin = std::max<int64_t>(0, end - kLanes);
          if (lane_sum((Words)(read(row(a_.mask, batch, head, 0), begin, end) != -INFINITY)))
            length = end;
        }
    return length;
  }

  void attend(int64_t batch, int64_t key_head, int64_t span) const {
    const auto [query_bytes, score_bytes, live_bytes] =
        task_scratch.take({group_ * width_ * 4, group_ * span_ * 4, span_ * 8});
    float* queries = reinterpret_cast<float*>(query_bytes);
    float* scores = reinterpret_cast<float*>(score_bytes);  // [group, span]
    int64_t* live = reinterpret_cast<int64_t*>(live_bytes);
    const int64_t first_head = key_head * group_, head_size = a_.head_size;
    const int64_t count = gather_live(batch, first_head, span, scores, live);
    const Rows keys = {row(a_.key, batch, key_head, 0), a_.key.strides[2] * kSize, live, count};
    const Rows values = {row(a_.value, batch, key_head, 0), a_.value.strides[2] * kSize, live,
                         count};
    const auto slot = [&](int64_t h) {
      return (batch * a_.heads + first_head + h) * spans_ + span;
    };

    for (int64_t h = 0; h < group_; ++h)
      for (int64_t d = 0; d < head_size; d += kLanes)
        store(queries + h * width_ + d,
              read(row(a_.query, batch, first_head + h, 0), d, head_size));
    for (int64_t i = 0; i < count; i += kTogether) {
      keys.prefetch(i + 2 * kTogether, head_size * kSize);
      values.prefetch(i, head_size * kSize);
      const auto rows = keys.from(i);
      for (int64_t h = 0; h < group_; ++h) {
        Floats dots[kTogether] = {};
        for_each_vector(rows, [&](int64_t d, const Floats(&key)[kTogether]) {
          QS_UNROLLED (int j = 0; j < kTogether; ++j)
            dots[j] += load<Floats>(queries + h * width_ + d) * key[j];
        });
        QS_UNROLLED (int j = 0; j < kTogether; ++j)
          scores[h * span_ + i + j] += total(dots[j]) * a_.scale;
      }
    }

    for (int64_t h = 0; h < group_; ++h) {
      Partial& partial = partials_[slot(h)];
      partial.sum = exponentiate(scores + h * span_, count, partial.top);
      std::fill_n(outputs_ + slot(h) * width_, width_, 0.f);
    }
    for (int64_t i = 0; i < count; i += kTogether) {
      values.prefetch(i + 2 * kTogether, head_size * kSize);
      const auto rows = values.from(i);
      for (int64_t h = 0; h < group_; ++h) {
        const auto weights = load<std::array<float, kTogether>>(scores + h * span_ + i);
        float* output = outputs_ + slot(h) * width_;
        for_each_vector(rows, [&](int64_t d, const Floats(&value)[kTogether]) {
          Floats sum = load<Floats>(output + d);
          QS_UNROLLED (int j = 0; j < kTogether; ++j) sum += weights[j] * value[j];
          store(output + d, sum);
        });
      }
    }
  }

  // Calls body(d, each row's vector at d) along the head.
  template <class Body>
  QS_INLINE void for_each_vector(const std::array<const char*, kTogether>& rows,
                                 const Body& body) const {
    const int64_t head_size = a_.head_size;
    Floats vectors[kTogether];
    int64_t d = 0;
    for (; d + kLanes <= head_size; d += kLanes) {
      QS_UNROLLED (int j = 0; j < kTogether; ++j)
        vectors[j] = load_floats(rows[j] + d * kSize, Type);
      body(d, vectors);
    }
    if (d == head_size) return;
    QS_UNROLLED (int j = 0; j < kTogether; ++j) vectors[j] = read(rows[j], d, head_size);
    body(d, vectors);
  }

  // Lists the span's positions that some head of the group may see, and starts their scores at
  // the mask. Returns how many there are.
  int64_t gather_live(int64_t batch, int64_t first_head, int64_t span, float* scores,
                      int64_t* live) const {
    const int64_t begin = span * span_, end = std::min(length_, begin + span_);
    for (int64_t h = 0; h < group_; ++h)
      for (int64_t at = begin; at < end; at += kLanes)
        store(scores + h * span_ + at - begin,
              a_.mask.data ? read(row(a_.mask, batch, first_head + h, 0), at, end) : Floats{});
    int64_t count = 0;
    for (int64_t at = begin; at < end; ++at) {
      bool seen = false;
      for (int64_t h = 0; h < group_; ++h)
        seen |= (scores[h * span_ + count] = scores[h * span_ + at - begin]) != -INFINITY;
      live[count] = at;
      count += seen;
    }
    return count;
  }

  void combine(int64_t head) const {
    const Partial* partials = partials_ + head * spans_;
    for (int64_t span = 0; span < spans_; ++span) factors_[span] = partials[span].top;
    float top, sum = 0;
    exponentiate(factors_, spans_, top);
    for (int64_t span = 0; span < spans_; ++span) sum += factors_[span] * partials[span].sum;
    char* output = static_cast<char*>(a_.output) + head * a_.head_size * kSize;
    for (int64_t d = 0; d < a_.head_size; d += kLanes) {
      Floats value = {};
      for (int64_t span = 0; span < spans_; ++span)
        value += factors_[span] * load<Floats>(outputs_ + (head * spans_ + span) * width_ + d);
      store_some(output + d * kSize, Type, a_.head_size - d, sum == 0 ? Floats{} : value / sum);
    }
  }

  static constexpr int64_t kSize = size_of(Type);
  const Attention a_;
  const int64_t group_, width_, length_;
  int64_t span_, spans_;
  Partial* partials_;  // [batch * heads, spans]
  float* outputs_;     // [batch * heads, spans, width]: the values, weighted by e^(score - top)
  float* factors_;
};

}  // namespace

void decode_attention(const Attention& problem, const ThreadPool& pool) {
  if (!problem.batch || !problem.heads || !problem.head_size) return;
  if (problem.dtype == Dtype::float32) Decoding<Dtype::float32>(problem).run(pool);
  else if (problem.dtype == Dtype::bfloat16) Decoding<Dtype::bfloat16>(problem).run(pool);
  else Decoding<Dtype::float16>(problem).run(pool);
}

}  // namespace qsubclass
