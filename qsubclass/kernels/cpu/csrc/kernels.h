// The interface between the arithmetic, which knows nothing of torch, and its callers.
#pragma once

#include <cstdint>

namespace qsubclass {

enum class Dtype { float32, bfloat16, float16 };
enum class Layout { blocked, plain, tiled, marlin, int8 };

constexpr int kMaxWeights = 3;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
constexpr bool is_width(int64_t bits) { return (bits >= 2 && bits <= 6) || bits == 8; }
constexpr int64_t size_of(Dtype dtype) { return dtype == Dtype::float32 ? 4 : 2; }

// One [n, k] weight, W = (q - z) * s, as its layout stores it. All arrays are contiguous.
struct Weight {
  const void* codes;
  const void* scales;
  const void* zeros;  // null when symmetric
  const void* bias;   // [n] in the input's dtype, or null
  Dtype scale_dtype;
  int64_t n;
};

// y[m, sum of n] = x[m, k] @ concat(weights).T + concat(biases). The caller has checked it.
struct Problem {
  const void* x;
  void* y;
  int64_t y_stride;  // elements from one row of y to the next
  Dtype dtype;  // of x, y and the biases
  int64_t m, k;
  Layout layout;
  int bits;
  int64_t group_size;  // 1..k
  bool int8_inputs;
  const float* input_grid;  // {scale, zero} of static int8 inputs, or null
  int inner_k_tiles;        // tiled layout only
  int64_t padded_k;         // tiled layout only
  bool single_group;        // Marlin only: one row of scales is stored
  Weight weights[kMaxWeights];
  int weight_count;
};

// y[count, k] = table[rows]. The caller has checked it, every row among the rest.
struct Lookup {
  Weight table;
  Layout layout;  // blocked or int8
  int bits;
  int64_t k, group_size;  // 1..k
  const int64_t* rows;
  int64_t count;
  void* y;
  Dtype dtype;
};

// y[m, n] = x[m, k] @ weight[n, k].T + bias, all contiguous and of one dtype.
struct Dense {
  const void *x, *weight, *bias;  // the bias may be null
  void* y;
  Dtype dtype;
  int64_t m, n, k;
};

constexpr int kScaleBytes = 2;  // m and e, for a scale of (64 + m) * 2^e

// A [batch, heads, positions, last] array. The strides are in elements; the last is 1.
struct Strided {
  const void* data;
  int64_t strides[3];
  Dtype dtype;
  bool boolean;  // a mask of bytes instead, nonzero where a query may look
  bool scaled;   // rows of int8 codes instead, each followed by kScaleBytes
};

// output = softmax(scale * query @ key.T + mask) @ value, or 0 where every position is masked.
struct Attention {
  Strided query;  // [batch, heads, queries, head_size]
  Strided key;    // [batch, key_heads, positions, head_size]
  Strided value;  // [batch, key_heads, positions, value_size]
  Strided mask;   // [batch, heads, queries, positions], or null
  void* output;   // [batch, heads, queries, value_size], contiguous, in the query's dtype
  int64_t batch, heads, key_heads, queries, positions, head_size, value_size;
  float scale;
};

// For each j < count in turn, steps[j] = round((values[j] + pushes) / scale) within [low, high]
// and errors[j] = anchors[j] - steps[j] * scale, where pushes = feedback[j, :j] @ errors[:j].
struct Rounding {
  const float *values, *anchors;       // [count, n]
  const float* feedback;               // [count, count]
  const float *scales, *lows, *highs;  // [grids, n]
  const int64_t* groups;               // [count]: the grid of each j
  float *steps, *errors;               // [count, n]
  int64_t count, n;
};

// errors[c, g] = costs[g] @ (e - round(e))^2 for each grid c, where the rounding stays within
// [0, top] and e = values[g] * inverses[c, g] + points[c, g].
struct GridSearch {
  const float* values;             // [groups, width, n]
  const float* costs;              // [groups, width]
  const float *inverses, *points;  // [grids, groups, n]
  float* errors;                   // [grids, groups, n]
  int64_t grids, groups, width, n;
  float top;
};

// run(count, body, context) covers [0, count) with calls of body(begin, end, context).
struct ThreadPool {
  using Body = void (*)(int64_t begin, int64_t end, void* context);
  int threads;
  void (*run)(int64_t count, Body body, void* context);
};

void linear(const Problem& problem, const ThreadPool& pool);
// Rows [first, first + count) of one of the problem's weights, as bfloat16 [k, count].
// `first` is a multiple of 64.
void expand(const Problem& problem, const Weight& weight, int64_t first, int64_t count, void* to,
            const ThreadPool& pool);
void lookup(const Lookup& problem, const ThreadPool& pool);
void dense_linear(const Dense& problem, const ThreadPool& pool);
void decode_attention(const Attention& problem, const ThreadPool& pool);
void round_in_turn(const Rounding& problem, const ThreadPool& pool);
void grid_errors(const GridSearch& problem, const ThreadPool& pool);

}  // namespace qsubclass
