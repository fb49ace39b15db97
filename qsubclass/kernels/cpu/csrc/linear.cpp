// The skeleton that every layout shares. For each slab of rows: prepare the rows, then let the
// threads take tasks, each of which decodes a panel, multiplies it and writes its outputs.
#include "decoders.h"
#include "int8_rows.h"
#include "kernels.h"
#include "multiply.h"
#include "rotation.h"
#include "threads.h"

namespace qsubclass {
namespace {

constexpr int64_t kSlabBytes = 8 << 20, kSlabRows = 512;  // bound the prepared copy of x
constexpr int64_t kProductsPerThread = 1 << 15;           // less is not worth waking a thread for
constexpr int64_t kInputsPerTask = 1 << 12, kTasksPerThread = 8;
constexpr int64_t kSpellingRows = 24, kSpeltBytes = 1 << 18;  // that repay it; that stay in L2
constexpr int64_t kStreamAhead = 4096;  // bytes

thread_local Scratch slab_scratch, task_scratch;

bool splits_inputs(Kind kind) { return kind.width == 8 ? Dot<8>::kSplit : Dot<4>::kSplit; }

Geometry geometry_of(const Problem& p) { return {p.k, p.group_size, kind_of(p.bits, p.type).halves}; }

// What a thread needs for a task. A layout that is read `in_place` needs no room for a panel.
struct Buffers {
  float *sums, *weights;
  PanelBuffers panel;

  Buffers(const Geometry& shape, int bits, int64_t rows, bool in_place, bool typed) {
    const int64_t columns = in_place ? 0 : kPanel;
    const int64_t grid = shape.groups * (typed ? kPanel : columns);
    const auto [totals, floats, codes, scales, zeros, offsets, spare] = task_scratch.take(
        {(rows + 1) * kPanel * 4, kFloatSteps * kStep * kTileColumns * 4,
         shape.steps * bits * columns * 4, grid * 4, grid, grid * 4 * typed,
         (shape.k / 4 + 8) * columns});
    sums = reinterpret_cast<float*>(totals), weights = reinterpret_cast<float*>(floats);
    panel = {reinterpret_cast<uint32_t*>(codes), scales, reinterpret_cast<uint8_t*>(zeros),
             reinterpret_cast<float*>(offsets), reinterpret_cast<uint32_t*>(spare)};
  }
};

// Rows [first_row, first_row + rows) of one problem.
class Slab {
 public:
  Slab(const Problem& problem, const Geometry& shape, const Decoder& decoder, Format format,
       int64_t first_row, int64_t rows)
      : problem_(problem),
        shape_(shape),
        decoder_(decoder),
        kind_(kind_of(decoder.bits, problem.type)),
        format_(format),
        first_row_(first_row),
        rows_(rows),
        digits_(format == Format::digits ? kDigits : 1),
        direct_(problem.layout == Layout::int8 && format != Format::floats &&
                rows * digits_ <= kMostDirectRows),
        spells_(kind_.table && !kind_.halves && format != Format::floats &&
                rows * digits_ >= kSpellingRows),
        in_place_(direct_ || (problem.layout == Layout::blocked && !spells_)) {}

  // Returns a bit for each row that digits do not serve. Its outputs are still to be made.
  uint64_t run(const ThreadPool& pool) {
    allocate_inputs();
    const int64_t batch = ceil_div(kInputsPerTask, shape_.k);
    share(pool, (rows_ - 1) / batch, ceil_div(rows_, batch), [this, batch](auto next) {
      for (int64_t task; (task = next()) >= 0;)
        prepare(task * batch, std::min(rows_, (task + 1) * batch));
    });
    if (__builtin_popcountll(unserved_) == rows_) return unserved_;
    plan_tasks(pool.threads);
    const int64_t products = inputs_.rows * width_ * shape_.k;
    share(pool, products / kProductsPerThread, strips_ * bands_, [this](auto next) {
      const Buffers buffers(shape_, spells_ ? 8 : decoder_.bits, band_ * digits_, in_place_, problem_.type);
      for (int64_t task; (task = next()) >= 0;) compute(task, buffers);
    });
    return digits_ > 1 ? unserved_ | (~audible_ & ((uint64_t(1) << rows_) - 1)) : 0;
  }

 private:
  void allocate_inputs() {
    const bool floats = format_ == Format::floats;
    const int height = direct_ ? 1 : floats ? kFloatRows : kIntegerRows;
    const int step_bytes = kStep * (floats ? 4 : splits_inputs(kind_) ? 2 : 1);
    const int center = problem_.type ? problem_.type->center : 1 << (problem_.bits - 1);
    const int offset = (kind_.width == 8 ? Dot<8>::kShift : 0) - center;
    const int64_t rows = rows_ * digits_, row_bytes = shape_.steps * step_bytes;
    const int64_t summary_bytes = rows * shape_.groups * sizeof(GroupSummary);
    const auto [values, summaries, ones] =
        slab_scratch.take({rows * row_bytes, summary_bytes, row_bytes});
    inputs_ = {rows,   height, step_bytes,
               offset, values, reinterpret_cast<GroupSummary*>(summaries)};

    // sum(w * (xq - zx)) = sum(w * xq) - zx * sum(w): the second term is one more row, of ones.
    if (const float* grid = problem_.input_grid; grid && grid[1] != 0 && !floats) {
      ones_summary_ = {-grid[0] * grid[1], float(shape_.k), uint32_t(shape_.k) * offset};
      ones_ = {1, 1, step_bytes, offset, ones, &ones_summary_};
      const RowSlot slot(ones_, shape_, 0);
      for (int64_t k = 0; k < shape_.steps * kStep; ++k) *slot.at(k) = k < shape_.k;
      slot.split_if_wanted(shape_);
    }
  }

  void prepare(int64_t begin, int64_t end) {
    const int64_t length = shape_.steps * kStep;
    float* row = reinterpret_cast<float*>(task_scratch.take({length * 4})[0]);
    const uint8_t* order = decoder_.reorders ? decoder_.order.data() : nullptr;
    for (int64_t m = begin; m < end; ++m) {
      const int64_t offset = (first_row_ + m) * shape_.k * size_of(problem_.dtype);
      read_row(static_cast<const char*>(problem_.x) + offset, problem_.dtype, shape_, order, row);
      if (problem_.rotation.block) rotate(problem_.rotation, shape_.k, row);
      const auto slot = [&](int digit) { return RowSlot(inputs_, shape_, m * digits_ + digit); };
      const float* grid = problem_.input_grid;
      if (grid) std::fill(row + shape_.k, row + length, -grid[0] * grid[1]);  // so that xq = 0
      if (format_ == Format::floats) {
        if (problem_.int8_inputs) round_as_int8(row, shape_, grid);
        if (grid) std::fill(row + shape_.k, row + length, 0.f);
        write_floats(row, shape_, slot(0));
      } else if (format_ == Format::int8) {
        write_int8(row, shape_, grid, slot(0));
      } else {
        const Spread spread = write_digits(row, shape_, {slot(0), slot(1), slot(2)});
        if (!spread.is_narrow(shape_, problem_.dtype)) unserved_ |= uint64_t(1) << m;
      }
    }
  }

  // Whether each packed byte is used once, straight from memory.
  bool streams() const {
    return direct_ || (in_place_ && format_ != Format::floats && inputs_.rows <= kStreamingRows);
  }

  // A task is a strip of outputs by a band of rows, small enough for the threads to end together.
  void plan_tasks(int threads) {
    const int64_t wanted = threads == 1 ? 1 : kTasksPerThread * threads;
    for (int i = 0; i < problem_.weight_count; ++i) width_ += problem_.weights[i].n;
    while (streams() && strip_ > kBlock && width_ < wanted * strip_) strip_ /= 2;
    while (spells_ && strip_ > kTileColumns && strip_ * shape_.k > kSpeltBytes) strip_ /= 2;
    for (int i = 0; i < problem_.weight_count; ++i)
      strips_ += ceil_div(problem_.weights[i].n, strip_);

    // Where every band decodes its panel anew, it needs more rows to pay for that.
    const int64_t least_rows = in_place_ && format_ != Format::floats ? 4 * kIntegerRows : 96;
    const int64_t bands =
        std::min(ceil_div(wanted, std::max<int64_t>(strips_, 1)), ceil_div(rows_, least_rows));
    band_ = round_up(ceil_div(rows_, bands), inputs_.height);  // whole tiles, whatever the digits
    bands_ = ceil_div(rows_, band_);
  }

  void compute(int64_t task, const Buffers& buffers) {
    const Weight* weight = problem_.weights;
    int64_t first = task / bands_ * strip_, y_column = 0;
    for (; first >= weight->n; ++weight) {
      first -= round_up(weight->n, strip_);
      y_column += weight->n;
    }
    const int64_t count = std::min(weight->n - first, strip_);
    const int64_t begin = task % bands_ * band_, end = std::min(rows_, begin + band_);
    const Dtype dtype = problem_.dtype;
    const int64_t size = size_of(dtype);
    const int64_t stride = problem_.y_stride * size;
    char* y =
        static_cast<char*>(problem_.y) + (first_row_ + begin) * stride + (y_column + first) * size;
    const Outputs outputs = {y, stride, count * size, digits_};

    float *sums = buffers.sums, *bias = sums + (end - begin) * digits_ * kPanel;
    std::fill(sums, bias + kPanel, 0.f);
    if (const char* from = static_cast<const char*>(weight->bias))
      for (int64_t i = 0; i < count; i += kLanes)
        store(bias + i, load_some(from + (first + i) * size, dtype, count - i));

    const Source source = {buffers.panel, problem_, *weight, shape_, first, count};
    if (direct_) {
      add_int8_rows(source, inputs_, sums);
      if (ones_.rows) add_int8_rows(source, ones_, bias);
      listen(begin, end, sums, count, [&](int64_t, int64_t i) {
        const Dtype type = weight->scale_dtype;
        return load_some(static_cast<const char*>(weight->scales) + (first + i) * size_of(type),
                         type, count - i);
      });
    } else {
      Panel panel = decoder_.decode(source);
      if (spells_) panel = spell_out(panel, kind_, shape_, source.codes);
      const Kind kind = spells_ ? spelt_out(kind_) : kind_;
      const Multiplication product = {shape_, panel, kind, upcoming(source), outputs};
      if (format_ == Format::floats) product.add_floats(inputs_, begin, end, buffers.weights, sums);
      else product.add_integers(inputs_, begin * digits_, end * digits_, sums);
      if (ones_.rows) product.add_integers(ones_, 0, 1, bias);
      listen(begin, end, sums, count, [&](int64_t group, int64_t i) {
        return Columns(panel, shape_, decoder_.bits, i).scales(panel, group);
      });
    }

    for (int64_t m = begin; m < end; ++m, sums += digits_ * kPanel, y += outputs.stride)
      for (int64_t i = 0; i < count; i += kLanes) {
        Floats total = load<Floats>(sums + i);
        if (digits_ > 1)
          total = total + load<Floats>(sums + kPanel + i) + load<Floats>(sums + 2 * kPanel + i);
        store_some(y + i * size, dtype, count - i, total + load<Floats>(bias + i));
      }
  }

  // `Spread` cannot see a row that is mostly large values. If their weights are zero, every output
  // is far smaller than one such value could make it, and so is mostly rounding error.
  // This notes the rows that have a larger output: as a rule, their very first.
  template <class Scales>
  void listen(int64_t begin, int64_t end, const float* sums, int64_t count, Scales scales_of) {
    for (int64_t m = begin; digits_ > 1 && m < end; ++m, sums += kDigits * kPanel) {
      if (audible_.load(std::memory_order_relaxed) >> m & 1) continue;
      const RowSlot top(inputs_, shape_, m * kDigits + kDigits - 1);
      const auto unit = [&](int64_t group) { return top.summaries[group * top.height].scale; };
      int64_t loudest = 0;
      for (int64_t group = 1; group < shape_.groups; ++group)
        if (unit(group) > unit(loudest)) loudest = group;
      const int width = kind_.table ? problem_.type->width : problem_.bits;
      const float reach = unit(loudest) * (2 << width);  // times a scale: 1/32 of the most
      float least = 0;
      for (int64_t i = 0; i < count; ++i) {
        if (i % kLanes == 0) least = reach * float_max((Floats)((Words)scales_of(loudest, i) << 1 >> 1));
        if (std::abs(sums[i] + sums[kPanel + i] + sums[2 * kPanel + i]) < least) continue;
        audible_ |= uint64_t(1) << m;
        break;
      }
    }
  }

  void add_int8_rows(const Source& source, const Inputs& inputs, float* sums) const {
    for (int64_t row = 0; row < inputs.rows; row += kDirectRows) {
      Inputs some = inputs;
      some.values += row * shape_.steps * inputs.step_bytes, some.summaries += row;
      const int height = std::min<int64_t>(kDirectRows, inputs.rows - row);
      with_constant<1, kDirectRows>(height, [&](auto rows) {
        int8_rows<rows()>(source.weight, shape_, source.first, source.count, some,
                          sums + row * kPanel);
      });
    }
  }

  // The codes that this thread will most likely read next.
  Upcoming upcoming(const Source& source) const {
    const void* codes = source.weight.codes;
    const Layout layout = problem_.layout;
    if (layout == Layout::marlin) return {codes, 0, 0};  // scattered: left to its decoder
    const int64_t k = layout == Layout::tiled ? problem_.padded_k
                      : in_place_ || spells_  ? shape_.steps * kStep
                                              : shape_.k;
    const int64_t row_bytes = k * problem_.bits / 8;
    if (streams()) return {codes, source.first * row_bytes + kStreamAhead, kPanel * row_bytes};
    // With few rows a decoder takes half of the time, so it fetches half of the bytes itself.
    const bool few = !in_place_ && inputs_.rows <= inputs_.height;
    return {codes, (source.first + source.count) * row_bytes, kPanel * row_bytes / (few ? 2 : 1)};
  }

  const Problem& problem_;
  const Geometry& shape_;
  const Decoder& decoder_;
  const Kind kind_;
  const Format format_;
  const int64_t first_row_, rows_;
  const int digits_;
  const bool direct_;    // by int8_rows.h, without a panel
  const bool spells_;    // by `spell_out`
  const bool in_place_;  // no decoder copies the codes
  Inputs inputs_ = {}, ones_ = {};
  GroupSummary ones_summary_ = {};
  std::atomic<uint64_t> unserved_ = 0, audible_ = 0;  // a bit a row
  int64_t width_ = 0, strip_ = kPanel, strips_ = 0, band_ = 0, bands_ = 0;
};

// Digits cost three int8 products a row, floats one float product and dequantizing the weight.
Format choose_format(const Problem& problem, Kind kind) {
  if (!kind.width) return Format::floats;
  if (problem.int8_inputs)
    return problem.group_size <= kMaxIntegerGroup ? Format::int8 : Format::floats;
  constexpr int kMostRows = kLanes == 16 && !Dot<4>::kNarrow ? 32 : 16;
  const int most_rows = splits_inputs(kind) ? 2 : kMostRows;
  const bool few = problem.m <= most_rows && problem.group_size <= kMaxDigitGroup;
  return few ? Format::digits : Format::floats;
}

}  // namespace

void linear(const Problem& problem, const ThreadPool& pool) {
  if (problem.m == 0) return;
  const Geometry shape = geometry_of(problem);
  const Decoder decoder = choose_decoder(problem, shape);
  const Format format = choose_format(problem, kind_of(decoder.bits, problem.type));
  const int64_t row_bytes = shape.steps * kStep * (format == Format::floats ? 4 : 1);
  const int64_t most_rows = std::clamp<int64_t>(kSlabBytes / row_bytes, 64, kSlabRows);
  const int64_t rows = ceil_div(problem.m, ceil_div(problem.m, most_rows));
  for (int64_t row = 0; row < problem.m; row += rows) {
    uint64_t unserved =
        Slab(problem, shape, decoder, format, row, std::min(rows, problem.m - row)).run(pool);
    while (unserved) {  // by runs of neighbours
      const int first = __builtin_ctzll(unserved), count = __builtin_ctzll(~(unserved >> first));
      Slab(problem, shape, decoder, Format::floats, row + first, count).run(pool);
      unserved &= ~uint64_t(0) << (first + count);
    }
  }
}

void expand(const Problem& problem, const Weight& weight, int64_t first, int64_t count, void* to,
            const ThreadPool& pool) {
  const Geometry shape = geometry_of(problem);
  const Decoder decoder = choose_decoder(problem, shape);
  const int64_t panels = ceil_div(count, kPanel);
  share(pool, panels, panels, [&](auto next) {
    const Buffers buffers(shape, decoder.bits, 0, problem.layout == Layout::blocked, problem.type);
    for (int64_t task; (task = next()) >= 0;) {
      const int64_t start = task * kPanel, width = std::min<int64_t>(kPanel, count - start);
      const Panel panel =
          decoder.decode({buffers.panel, problem, weight, shape, first + start, width});
      for (int64_t step = 0; step < shape.steps; ++step) {
        for (int column = 0; column < width; column += kTileColumns) {
          dequantize_any(kind_of(decoder.bits, problem.type), panel, shape, column, step, step + 1,
                         buffers.weights);
          for (int i = 0; i < kStep; ++i) {
            const int64_t place = step * kStep + (decoder.reorders ? decoder.order[i] : i);
            const int64_t group = place / shape.stride, k = place % shape.stride;
            if (k >= shape.length(group)) continue;
            uint16_t* row = static_cast<uint16_t*>(to) + (group * shape.group_size + k) * count;
            for (int j = 0; j < kTileColumns && column + j < width; j += kLanes)
              store_some(row + start + column + j, Dtype::bfloat16, width - column - j,
                         load<Floats>(buffers.weights + i * kTileColumns + j));
          }
        }
      }
    }
  });
}

}  // namespace qsubclass
