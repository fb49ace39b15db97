// The solver's inner loop. A weight's rows never meet in it, so the lanes run along those, and a
// strip of rows stays in the cache while it goes through all the columns on all the grids.
#include "kernels.h"
#include "simd.h"
#include "threads.h"

namespace qsubclass {
namespace {

constexpr int kVectors = 4, kStrip = kVectors * kLanes;
constexpr int64_t kProductsPerThread = 1 << 17;

thread_local Scratch strip_scratch;

struct Lanes {
  Floats v[kVectors];
};

class Strip {
 public:
  Strip(const Rounding& p, int64_t first) : p_(p), first_(first) {
    const int64_t bytes = p.count * sizeof(Lanes);
    const auto room = strip_scratch.take({bytes, bytes, bytes, bytes});
    values_ = reinterpret_cast<Lanes*>(room[0]), anchors_ = reinterpret_cast<Lanes*>(room[1]);
    levels_ = reinterpret_cast<Lanes*>(room[2]), errors_ = reinterpret_cast<Lanes*>(room[3]);
    for (int64_t j = 0; j < p.count; ++j)
      values_[j] = read(p.values, j), anchors_[j] = read(p.anchors, j);
  }

  void solve() {
    Lanes scale = read(p_.scales, 0), shift = read(p_.shifts, 0), least = {}, chosen = {};
    for (int64_t grid = 0; p_.grids > 1 && grid < p_.grids; ++grid) {
      const Lanes its_scale = read(p_.scales, grid), its_shift = read(p_.shifts, grid);
      const Lanes cost = round<false>(its_scale, its_shift);
      QS_UNROLLED (int v = 0; v < kVectors; ++v) {
        const Ints better = grid ? cost.v[v] < least.v[v] : Ints{} - 1;
        least.v[v] = better ? cost.v[v] : least.v[v];
        scale.v[v] = better ? its_scale.v[v] : scale.v[v];
        shift.v[v] = better ? its_shift.v[v] : shift.v[v];
        chosen.v[v] = better ? splat(float(grid)) : chosen.v[v];
      }
    }
    round<true>(scale, shift);
    write(p_.chosen, 0, chosen);
    for (int64_t j = 0; j < p_.count; ++j)
      write(p_.levels, j, levels_[j]), write(p_.errors, j, errors_[j]);
  }

 private:
  Lanes read(const float* matrix, int64_t line) const {
    Lanes lanes = {};
    for (int64_t v = 0, row = first_; v < kVectors && row < p_.n; ++v, row += kLanes)
      lanes.v[v] = load_some(matrix + line * p_.n + row, Dtype::float32, p_.n - row);
    return lanes;
  }

  void write(float* matrix, int64_t line, const Lanes& lanes) const {
    for (int64_t v = 0, row = first_; v < kVectors && row < p_.n; ++v, row += kLanes)
      store_some(matrix + line * p_.n + row, Dtype::float32, p_.n - row, lanes.v[v]);
  }

  // Takes the strip through every column on one grid, and returns what that costs.
  template <bool Keep>
  Lanes round(const Lanes& scale, const Lanes& shift) const {
    const float *nearest = p_.nearest, *costs = p_.costs, *feedback = p_.feedback;
    const int64_t count = p_.count;
    const Floats low = splat(p_.low), high = splat(p_.high);
    const Lanes *values = values_, *anchors = anchors_;
    Lanes *errors = errors_, *levels = levels_;
    Lanes inverse, cost = {};
    QS_UNROLLED (int v = 0; v < kVectors; ++v)
      inverse.v[v] = scale.v[v] == 0 ? Floats{} : 1.f / scale.v[v];

    const auto settle = [&](int64_t j, int v, Floats target) __attribute__((always_inline)) {
      Floats level = (target + shift.v[v]) * inverse.v[v];
      if (nearest) {
        level = gather(nearest, (Words)level >> 16);
      } else {
        level = level < high ? level : high;
        level = to_floats((Words)round_to_ints(level > low ? level : low));
      }
      const Floats value = level * scale.v[v] - shift.v[v], miss = target - value;
      if (Keep) levels[j].v[v] = level;
      else cost.v[v] += miss * miss * costs[j];
      return errors[j].v[v] = anchors[j].v[v] - value;
    };

    // Two columns at a time share their loads of the earlier errors.
    for (int64_t j = 0; j < count; j += 2) {
      const int64_t next = std::min(j + 1, count - 1);
      Lanes first = values[j], second = values[next];
      for (int64_t i = 0; feedback && i < j; ++i)
        QS_UNROLLED (int v = 0; v < kVectors; ++v) {
          first.v[v] += feedback[j * count + i] * errors[i].v[v];
          second.v[v] += feedback[next * count + i] * errors[i].v[v];
        }
      const float share = feedback ? feedback[next * count + j] : 0;
      QS_UNROLLED (int v = 0; v < kVectors; ++v) second.v[v] += share * settle(j, v, first.v[v]);
      if (next > j) QS_UNROLLED (int v = 0; v < kVectors; ++v) settle(next, v, second.v[v]);
    }
    return cost;
  }

  const Rounding& p_;
  const int64_t first_;
  Lanes *values_, *anchors_, *levels_, *errors_;
};

}  // namespace

void round_columns(const Rounding& p, const ThreadPool& pool) {
  const int64_t work = p.grids * p.count * p.n * (16 + (p.feedback ? p.count : 0));
  share(pool, work / kProductsPerThread, ceil_div(p.n, kStrip), [&](auto next) {
    for (int64_t strip; (strip = next()) >= 0;) Strip(p, strip * kStrip).solve();
  });
}

}  // namespace qsubclass
