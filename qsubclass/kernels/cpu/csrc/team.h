// Keeps torch's threads together for a whole decode step. Between two products only the leader has
// work, so the others fetch the weights that came next in the last step, and memory stays busy.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>

#include "kernels.h"

namespace qsubclass {

class Team {
 public:
  static inline thread_local Team* current = nullptr;  // the one that this thread leads

  struct Span {
    const void* start;
    int64_t bytes;
  };

  // Runs step() on this thread, while the pool's others serve it.
  void lead(const ThreadPool& pool, void (*step)()) {
    step_ = step, size_ = std::min(pool.threads, kMaxMembers), next_ = 0, ended_ = false;
    const auto body = [](int64_t member, int64_t, void* context) {
      Team& team = *static_cast<Team*>(context);
      if (member) return team.serve(member);
      current = &team;
      team.step_();
      current = nullptr, team.ended_ = true;
    };
    pool.run(size_, body, this);
  }

  ThreadPool pool() const {
    return {size_, [](int64_t count, ThreadPool::Body body, void* context) {
              current->run(count, body, context);
            }};
  }

  // Notes the memory that the coming product reads, in the order of its tasks.
  void will_read(const Span* spans, int count) {
    const int index = next_.load(kRelaxed);
    if (index == kMaxProducts) return;
    for (int i = 0; i < kMaxWeights; ++i) {
      products_[index][i].start.store(i < count ? uintptr_t(spans[i].start) : 0, kRelaxed);
      products_[index][i].bytes.store(i < count ? spans[i].bytes : 0, kRelaxed);
    }
    next_.store(index + 1, kRelaxed);
  }

 private:
  static constexpr int kMaxMembers = 128, kMaxProducts = 1024, kProductsAhead = 8;
  static constexpr int64_t kLine = 64, kBurst = 16 * kLine, kMostBytes = 6 << 20;
  static constexpr int kSpinsBeforeYield = 1 << 12;
  static constexpr auto kRelaxed = std::memory_order_relaxed;
  enum State { idle, offered, taken };

  void run(int64_t count, ThreadPool::Body body, void* context) {
    body_ = body, context_ = context;
    for (int64_t i = 1; i < count; ++i) slots_[i].state.store(offered, std::memory_order_release);
    body(0, 1, context);
    for (int64_t i = 1; i < count; ++i) take(i);  // from a member that is late, or never came
    for (int64_t i = 1, spins = 0; i < count; ++i)
      while (slots_[i].state.load(std::memory_order_acquire) != idle) wait(spins);
  }

  bool take(int64_t member) noexcept {
    std::atomic<State>& state = slots_[member].state;
    State expected = offered;
    if (state.load(kRelaxed) != offered || !state.compare_exchange_strong(expected, taken))
      return false;
    body_(member, member + 1, context_);
    state.store(idle, std::memory_order_release);
    return true;
  }

  void serve(int64_t member) {
    int product = 0;
    for (int64_t done = 0, spins = 0; !ended_.load(kRelaxed);) {
      if (take(member)) spins = 0;
      const int next = next_.load(kRelaxed);
      if (product < next) product = next, done = 0;
      if (product >= std::min(next + kProductsAhead, kMaxProducts)) wait(spins);
      else if (fetch(product, member, done)) done += kBurst;
      else ++product, done = 0;
    }
  }

  // A member fetches what its own tasks will read.
  // A prefetch never faults, so a stale span is harmless.
  bool fetch(int product, int64_t member, int64_t done) const {
    int64_t total = 0;
    for (const auto& span : products_[product]) total += span.bytes.load(kRelaxed);
    if (done >= std::min(total / size_, kMostBytes)) return false;
    int64_t offset = (total / size_ * member + done) % total;
    for (const auto& span : products_[product]) {
      const int64_t bytes = span.bytes.load(kRelaxed);
      if (offset < bytes) {
        const uintptr_t start = span.start.load(kRelaxed) + offset;
        for (int64_t i = 0; i < kBurst; i += kLine)
          __builtin_prefetch(reinterpret_cast<const void*>(start + i), 0, 2);
        break;
      }
      offset -= bytes;
    }
    return true;
  }

  static void wait(int64_t& spins) {
    if (++spins > kSpinsBeforeYield) std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }

  struct alignas(2 * kLine) Slot {
    std::atomic<State> state{idle};
  } slots_[kMaxMembers];
  struct SharedSpan {
    std::atomic<uintptr_t> start{0};
    std::atomic<int64_t> bytes{0};
  } products_[kMaxProducts][kMaxWeights];
  std::atomic<int> next_{0};  // the product that comes after the running one
  std::atomic<bool> ended_{false};
  void (*step_)() = nullptr;
  ThreadPool::Body body_ = nullptr;
  void* context_ = nullptr;
  int size_ = 1;
};

}  // namespace qsubclass
