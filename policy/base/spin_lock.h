#pragma once

#include <atomic>
#include <chrono>
#include <thread>

#include "policy/base/guarded.h"
#include "policy/base/uncancellable.h"

namespace gpuguard {

// For sections of a few nanoseconds. A mutex wakes its waiters, and the atomic step which that needs in each
// unlock would be a third of what an allocation costs here. These waiters wake by themselves.
class SpinLock {
 public:
  bool try_lock() { return !is_held_.exchange(true, std::memory_order_acquire); }
  void unlock() { is_held_.store(false, std::memory_order_release); }
  void lock() {
    if (!try_lock()) [[unlikely]]
      wait();
  }

 private:
  [[gnu::noinline]] void wait() {
    constexpr int kSpins = 4000;
    for (int looks = 0; is_held_.load(std::memory_order_relaxed) || !try_lock(); ++looks) {
      if (looks < kSpins) continue;
      // The holder is in a system call or has lost its core, perhaps to this thread.
      const Uncancellable uncancellable;
      std::this_thread::sleep_for(std::chrono::microseconds(20));
      looks = 0;
    }
  }

  std::atomic<bool> is_held_ = false;
};

using Locked = Held<SpinLock>;

template <class Value>
using UnderLock = GuardedBy<Value, SpinLock>;

}  // namespace gpuguard
