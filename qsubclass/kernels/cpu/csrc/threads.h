// Sharing work among threads, and the memory that each keeps.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <memory>

#include "simd.h"

namespace qsubclass {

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

// Runs worker(next) on up to `threads` threads; next() gives a task of [0, count), or -1 at the
// end. Each thread walks its own share in order, which keeps its reads sequential, and then helps
// with its neighbours' shares, since cores are seldom equally fast.
template <class Worker>
void share(const ThreadPool& pool, int64_t threads, int64_t count, const Worker& worker) {
  constexpr int64_t kMaxThreads = 128, kNeighbours = 3;
  struct alignas(2 * kLineBytes) Share {
    std::atomic<int64_t> next;
    int64_t end;
  } shares[kMaxThreads];
  threads = std::max<int64_t>(1, std::min({threads, count, int64_t(pool.threads), kMaxThreads}));
  for (int64_t i = 0; i < threads; ++i) {
    shares[i].next.store(count * i / threads, std::memory_order_relaxed);
    shares[i].end = count * (i + 1) / threads;
  }
  auto run = [&shares, threads, worker](int64_t begin, int64_t end) {
    const int64_t last = std::min(end + kNeighbours, begin + threads);
    worker([&]() -> int64_t {
      for (; begin < last; ++begin) {
        Share& share = shares[begin < threads ? begin : begin - threads];
        const int64_t task = share.next.fetch_add(1, std::memory_order_relaxed);
        if (task < share.end) return task;
      }
      return -1;
    });
  };
  const auto call = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<decltype(run)*>(context))(begin, end);
  };
  if (threads == 1) call(0, 1, &run);
  else pool.run(threads, call, &run);
}

}  // namespace qsubclass
