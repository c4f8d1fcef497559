#pragma once

#include <atomic>
#include <memory>

namespace gpuguard {

// Built at first use and never destroyed, so it works before constructors and during exit.
// Racing threads each build one and all but the first discard theirs. Waiting instead could deadlock:
// builders call the dynamic loader, and a waiter inside dlopen holds the loader's lock.
template <class Value>
class Lazy {
 public:
  [[nodiscard]] Value* peek() const { return value_.load(std::memory_order_acquire); }

  Value& get() {
    return get([] { return std::make_unique<Value>(); }, [](Value&) {});
  }

  // `announce` runs once, on the thread whose value was kept.
  Value& get(auto make, auto announce) {
    Value* value = peek();
    return value != nullptr ? *value : build(make, announce);
  }

  void abandon() { value_.store(nullptr); }

 private:
  [[gnu::noinline]] Value& build(auto make, auto announce) {
    std::unique_ptr<Value> fresh = make();
    Value* earlier = nullptr;
    if (!value_.compare_exchange_strong(earlier, fresh.get())) return *earlier;
    Value& kept = *fresh.release();
    announce(kept);
    return kept;
  }

  std::atomic<Value*> value_ = nullptr;
};

// The same, as a member of something that may be destroyed.
template <class Value>
class OwnedLazy : public Lazy<Value> {
 public:
  OwnedLazy() = default;
  OwnedLazy(const OwnedLazy&) = delete;
  OwnedLazy& operator=(const OwnedLazy&) = delete;
  ~OwnedLazy() { delete this->peek(); }
};

}  // namespace gpuguard
