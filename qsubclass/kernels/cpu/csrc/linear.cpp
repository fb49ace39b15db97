// The skeleton shared by every layout: prepare a slab of rows, deal (panel, tile) pairs evenly to
// the threads, and for each panel decode, multiply and write out.
#include "linear.h"

#include <atomic>
#include <memory>
#include <new>

#include "decoders.h"
#include "int8_rows.h"
#include "tiles.h"

namespace qsubclass {
namespace {

#ifndef QS_FEW
#define QS_FEW 1
#endif
#ifndef QS_DEPTH
#define QS_DEPTH (kLanes == 16 ? 4 : 8)
#endif
#ifndef QS_DIGITROWS
#define QS_DIGITROWS 4
#endif
constexpr int kMaxDigitRows = QS_DIGITROWS;  // beyond this, exact inputs are faster as floats
constexpr int kFloatSteps = QS_DEPTH;        // of weights dequantized at a time, to stay in L1
constexpr int64_t kSlabBytes = 8 << 20, kSlabRows = 512;
constexpr int64_t kProductsPerThread = 1 << 16, kInputsPerThread = 1 << 12;

// Memory that a thread keeps between calls: fresh pages would cost more than a small product.
class Scratch {
 public:
  // Returns an array of each size, aligned to a line. Earlier arrays are gone.
  template <size_t Count>
  std::array<char*, Count> take(const int64_t (&sizes)[Count]) {
    int64_t total = 0;
    for (int64_t size : sizes) total += round_up(size, kLineBytes);
    if (total > capacity_) {
      lines_.reset(new Line[total / kLineBytes]);
      capacity_ = total;
    }
    std::array<char*, Count> arrays;
    char* next = reinterpret_cast<char*>(lines_.get());
    for (size_t i = 0; i < Count; next += round_up(sizes[i++], kLineBytes)) arrays[i] = next;
    return arrays;
  }

 private:
  struct alignas(kLineBytes) Line {
    char bytes[kLineBytes];
  };
  std::unique_ptr<Line[]> lines_;
  int64_t capacity_ = 0;
};

thread_local Scratch slab_scratch, task_scratch;

// Calls body(begin, end) on even shares of [0, count), on at most `threads` threads.
template <class Body>
void share(const ThreadPool& pool, int64_t threads, int64_t count, const Body& body) {
  threads = std::min({threads, count, int64_t(pool.threads)});
  if (threads <= 1) return body(0, count);
  auto task = [&](int64_t begin, int64_t end) { body(count * begin / threads, count * end / threads); };
  const auto call = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<decltype(task)*>(context))(begin, end);
  };
  pool.run(threads, call, &task);
}

// Calls body(constant) with the compile-time constant in [Low, High] that equals `value`.
template <int Low, int High, class Body>
QS_INLINE void with_constant(int value, const Body& body) {
  if constexpr (Low < High)
    if (value != Low) return with_constant<Low + 1, High>(value, body);
  body(std::integral_constant<int, Low>{});
}

template <class Body>
QS_INLINE void with_bits(int bits, const Body& body) {
  if (bits == 8) body(std::integral_constant<int, 8>{});
  else with_constant<2, 4>(bits, body);
}

// Rows [first_row, first_row + rows) of one problem.
class Slab {
 public:
  Slab(const Problem& problem, const Geometry& shape, const Decoder& decoder, Format format,
       int64_t first_row, int64_t rows)
      : problem_(problem), shape_(shape), decoder_(decoder), first_row_(first_row), rows_(rows),
        digits_(format == Format::digits ? kDigits : 1),
        direct_(problem.layout == Layout::int8 && format != Format::floats && rows * digits_ <= kDirectRows) {
    const bool floats = format == Format::floats;
    const int height = direct_ ? 1 : floats ? kFloatRows : kIntegerRows;
    const int offset = (decoder.bits == 8 ? Dot<8>::kShift : 0) - (1 << (problem.bits - 1));
    const int64_t row_values = shape.steps * kStep, all_rows = rows * digits_;
    const auto [values, summaries, ones] =
        slab_scratch.take({all_rows * row_values * (floats ? 4 : 1),
                           all_rows * shape.groups * int64_t(sizeof(GroupSummary)), row_values});
    inputs_ = {format, all_rows, height, offset, values, reinterpret_cast<GroupSummary*>(summaries)};

    // sum(w * (xq - zx)) = sum(w * xq) - zx * sum(w): the second term is one more row, of ones.
    if (format == Format::static_int8 && problem.input_grid[1] != 0) {
      std::memset(ones, 0, row_values);
      std::memset(ones, 1, shape.k);
      ones_summary_ = {-problem.input_grid[0] * problem.input_grid[1], float(shape.k), uint32_t(shape.k) * offset};
      ones_ = {format, 1, 1, offset, ones, &ones_summary_};
    }

    // A band is the fewest rows that are whole both as tiles and as rows of x.
    band_rows_ = direct_ ? rows : height % digits_ == 0 ? height / digits_ : height;
    bands_ = ceil_div(rows, band_rows_);
    // With one band, a weight is read once: deal it in finer units, for an even split.
    unit_ = bands_ == 1 && problem.layout != Layout::marlin && !floats ? kBlock : kPanel;
    for (int i = 0; i < problem.weight_count; ++i) {
      units_ += ceil_div(problem.weights[i].n, unit_);
      width_ += problem.weights[i].n;
    }
  }

  void run(const ThreadPool& pool) const {
    share(pool, (rows_ - 1) * shape_.k / kInputsPerThread, rows_,
          [this](int64_t begin, int64_t end) { prepare(begin, end); });
    share(pool, inputs_.rows * width_ * shape_.k / kProductsPerThread, units_ * bands_,
          [this](int64_t begin, int64_t end) { compute(begin, end); });
  }

 private:
  void prepare(int64_t begin, int64_t end) const {
    const int64_t length = shape_.steps * kStep;
    float* row = reinterpret_cast<float*>(task_scratch.take({length * 4})[0]);
    const uint8_t* order = decoder_.reorders ? decoder_.order.data() : nullptr;
    for (int64_t m = begin; m < end; ++m) {
      const int64_t offset = (first_row_ + m) * shape_.k * size_of(problem_.dtype);
      read_row(static_cast<const char*>(problem_.x) + offset, problem_.dtype, shape_, order, row);
      const auto slot = [&](int digit) { return RowSlot<int8_t>(inputs_, shape_, m * digits_ + digit); };
      const float* grid = problem_.input_grid;
      if (inputs_.format == Format::floats) {
        write_floats(row, shape_, RowSlot<float>(inputs_, shape_, m));
      } else if (inputs_.format == Format::digits) {
        write_digits(row, shape_, {slot(0), slot(1), slot(2)});
      } else {
        if (grid) std::fill(row + shape_.k, row + length, -grid[0] * grid[1]);  // so that xq = 0
        write_int8(row, shape_, grid, slot(0));
      }
    }
  }

  // Works through the pairs [begin, end) of (unit of outputs, band of rows).
  void compute(int64_t begin, int64_t end) const {
    const int64_t decodes = problem_.layout != Layout::blocked && !direct_;
    const int64_t grid = decodes * shape_.groups * kPanel;
    const auto [sums, weights, codes, scales, zeros, spare] = task_scratch.take(
        {(inputs_.rows + 1) * kPanel * 4, kFloatSteps * kStep * kTileColumns * 4,
         decodes * shape_.steps * decoder_.bits * kPanel * 4, grid * 4, grid,
         decodes * (shape_.k / 4 + 8) * kLineBytes});
    while (begin < end) {
      const Weight* weight = problem_.weights;
      int64_t unit = begin / bands_, y_column = 0;
      for (; unit >= ceil_div(weight->n, unit_); ++weight) {
        unit -= ceil_div(weight->n, unit_);
        y_column += weight->n;
      }
      const int64_t band = begin % bands_, bands = std::min(bands_ - band, end - begin);
      const int64_t first = unit * unit_;
      const int64_t count = std::min({weight->n - first, int64_t(kPanel), (end - begin) * unit_});
      const Source source = {problem_, *weight, shape_, first, count, reinterpret_cast<uint32_t*>(codes),
                             scales, reinterpret_cast<uint8_t*>(zeros), reinterpret_cast<uint32_t*>(spare)};
      compute_panel(source, band * band_rows_, std::min(rows_, (band + bands) * band_rows_),
                    y_column + first, reinterpret_cast<float*>(weights), reinterpret_cast<float*>(sums));
      begin += bands * ceil_div(count, unit_);
    }
  }

  void compute_panel(const Source& source, int64_t begin, int64_t end, int64_t y_column,
                     float* weights, float* sums) const {
    const Panel panel = direct_ ? Panel{} : decoder_.decode(source);
    float* bias = sums + (end - begin) * digits_ * kPanel;
    std::fill(sums, bias + kPanel, 0.f);
    const Dtype dtype = problem_.dtype;
    if (const char* from = static_cast<const char*>(source.weight.bias))
      for (int64_t i = 0; i < source.count; i += kLanes)
        store(bias + i, load_some(from + (source.first + i) * size_of(dtype), dtype, source.count - i));

    if (inputs_.format == Format::floats) multiply_floats(panel, begin, end, weights, sums);
    else multiply_integers(source, panel, inputs_, begin * digits_, end * digits_, sums);
    if (ones_.rows) multiply_integers(source, panel, ones_, 0, 1, bias);

    for (int64_t m = begin; m < end; ++m, sums += digits_ * kPanel) {
      char* y = static_cast<char*>(problem_.y) + ((first_row_ + m) * width_ + y_column) * size_of(dtype);
      for (int64_t i = 0; i < source.count; i += kLanes) {
        Floats total = load<Floats>(sums + i);
        for (int digit = 1; digit < digits_; ++digit) total += load<Floats>(sums + digit * kPanel + i);
        store_some(y + i * size_of(dtype), dtype, source.count - i, total + load<Floats>(bias + i));
      }
    }
  }

  void multiply_integers(const Source& source, const Panel& panel, const Inputs& inputs,
                         int64_t begin, int64_t end, float* sums) const {
    if (direct_)
      return with_constant<1, kDirectRows>(inputs.rows, [&](auto rows) {
        int8_rows<rows()>(source.weight, shape_, source.first, source.count, inputs, sums);
      });
    with_bits(decoder_.bits, [&](auto bits) {
      for (int64_t row = begin; row < end; row += inputs.height, sums += inputs.height * kPanel) {
        const auto* x = reinterpret_cast<const int8_t*>(inputs.values) + row * shape_.steps * kStep;
        const GroupSummary* summaries = inputs.summaries + row * shape_.groups;
        with_constant<1, kIntegerRows>(inputs.height_from(row), [&](auto rows) {
          constexpr int kVectors = kLanes == 16 && rows() <= 3 ? QS_FEW : kTileVectors;
          for (int column = 0; column < source.count; column += kVectors * kLanes)
            integer_tile<decltype(bits)::value, rows(), kVectors>(panel, shape_, column, x, summaries, sums + column);
        });
      }
    });
  }

  void multiply_floats(const Panel& panel, int64_t begin, int64_t end, float* weights, float* sums) const {
    for (int64_t step = 0; step < shape_.steps; step += kFloatSteps) {
      const int64_t steps = std::min<int64_t>(kFloatSteps, shape_.steps - step);
      for (int column = 0; column < panel.blocks * kBlock; column += kTileColumns) {
        with_bits(decoder_.bits, [&](auto bits) {
          dequantize<bits()>(panel, shape_, column, step, step + steps, weights);
        });
        for (int64_t row = begin; row < end; row += kFloatRows)
          with_constant<1, kFloatRows>(inputs_.height_from(row), [&](auto rows) {
            const float* x = reinterpret_cast<const float*>(inputs_.values) + (row * shape_.steps + step * rows()) * kStep;
            float_tile<rows()>(weights, x, steps, sums + (row - begin) * kPanel + column);
          });
      }
    }
  }

  const Problem& problem_;
  const Geometry& shape_;
  const Decoder& decoder_;
  const int64_t first_row_, rows_;
  const int digits_;
  const bool direct_;  // the int8 layout read in place
  Inputs inputs_, ones_ = {};
  GroupSummary ones_summary_;
  int64_t band_rows_, bands_, unit_, units_ = 0, width_ = 0;
};

Format choose_format(const Problem& problem) {
  if (problem.int8_inputs) return problem.input_grid ? Format::static_int8 : Format::dynamic_int8;
  const bool few = problem.m <= kMaxDigitRows && problem.group_size <= kMaxIntegerGroup;
  return few ? Format::digits : Format::floats;
}

}  // namespace

void linear(const Problem& problem, const ThreadPool& pool) {
  if (problem.m == 0) return;
  const Geometry shape(problem.k, problem.group_size);
  const Decoder decoder = choose_decoder(problem, shape);
  const Format format = choose_format(problem);
  const int64_t row_bytes = shape.steps * kStep * (format == Format::floats ? 4 : 1);
  const int64_t most = std::clamp<int64_t>(kSlabBytes / row_bytes, 64, kSlabRows);
  const int64_t rows = ceil_div(problem.m, ceil_div(problem.m, most));
  for (int64_t row = 0; row < problem.m; row += rows)
    Slab(problem, shape, decoder, format, row, std::min(rows, problem.m - row)).run(pool);
}

}  // namespace qsubclass
