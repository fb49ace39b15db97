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

// How a group's scale is stored. number_types.py describes each.
enum class ScaleCode { floats, integer, shifted, pairs, nibbles, e4m3, e8m0 };

// A row of number_types.py. Only the blocked layout holds these.
struct NumberType {
  const char* name;
  int bits;
  int64_t group_size;  // 0 for any multiple of 32
  ScaleCode code;
  Dtype floats;
  int64_t block;  // columns under an outer float: -1 for a row, 0 for none
  bool has_offsets;
  // Where the levels are whole multiples of `unit`, level q is (bytes[q] - center) * unit, and
  // every byte fits `width` bits. Otherwise `width` is 0. `even` says that bytes[q] = q.
  int width, center;
  float unit;
  bool even;
  uint8_t bytes[32];
  float levels[256];

  int64_t float_count(int64_t k, int64_t groups) const {
    const int64_t blocks = block < 0 ? 1 : block ? ceil_div(k, block) : 0;
    return (code == ScaleCode::floats ? groups : blocks) * (1 + has_offsets);
  }
  int64_t row_bytes(int64_t k, int64_t groups) const {
    const int each = code == ScaleCode::floats ? 0 : code == ScaleCode::pairs ? 2 : 1;
    return float_count(k, groups) * size_of(floats) + groups * each;
  }
};

// x' = H (signs * x), with H in blocks: see rotation.py.
struct Rotation {
  int64_t block;         // 0 for none
  const int8_t* signs;   // [k]
};

// One [n, k] weight as its layout stores it. All arrays are contiguous.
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
  const NumberType* type;   // null for plain integers
  Rotation rotation;        // blocked layout only
  Weight weights[kMaxWeights];
  int weight_count;
};

// y[count, k] = table[rows]. The caller has checked it, every row among the rest.
struct Lookup {
  Weight table;
  Layout layout;  // blocked or int8
  int bits;
  int64_t k, group_size;  // 1..k
  const NumberType* type;
  Rotation rotation;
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

struct Matrix {
  const void* data;
  Dtype dtype;
  int64_t strides[2];  // in elements
};

// c[m, n] = or += alpha * a[m, k] @ b[k, n], with float32 sums, for sizes above 0.
struct Gemm {
  Matrix a, b;
  float* c;
  int64_t c_stride;
  int64_t m, n, k;
  float alpha;
  bool overwrite;
  bool rough;  // whether the operands may be rounded, about as finely as to float16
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

// Each row tries every grid, and keeps the first for which sum_j costs[j] * (t_j - q_j)^2 is least.
// For each j in turn, t_j = values[j] + feedback[j, :j] @ errors[:j]; levels[j] is the nearest to
// (t_j + shift) / scale; q_j = levels[j] * scale - shift; and errors[j] = anchors[j] - q_j.
struct Rounding {
  const float *values, *anchors;  // [count, n]
  const float* feedback;          // [count, count], or null
  const float* costs;             // [count]
  const float *scales, *shifts;   // [grids, n]
  const float* nearest;           // the level for each top half of a float; null for whole numbers
  float low, high;                // of those whole numbers
  float *levels, *errors;         // [count, n]
  float* chosen;                  // [n]: the grid's number
  int64_t count, n, grids;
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
void gemm(const Gemm& problem, const ThreadPool& pool);
void decode_attention(const Attention& problem, const ThreadPool& pool);
void round_columns(const Rounding& problem, const ThreadPool& pool);

}  // namespace qsubclass
