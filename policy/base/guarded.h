// State that can be reached only while its lock is held, which the compiler checks.
#pragma once

#include <mutex>
#include <optional>
#include <utility>

namespace gpuguard {

// Holds a mutex for as long as it lives. A function that needs the mutex held takes one of these as proof.
template <class Mutex>
class [[nodiscard]] Held {
 public:
  explicit Held(Mutex& mutex) : mutex_(mutex) { mutex.lock(); }
  Held(Mutex& mutex, std::adopt_lock_t /*is_locked*/) : mutex_(mutex) {}
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;
  ~Held() { mutex_.unlock(); }

  // Nothing if another thread has it.
  static std::optional<Held> try_lock(Mutex& mutex) {
    return mutex.try_lock() ? std::optional<Held>(std::in_place, mutex, std::adopt_lock) : std::nullopt;
  }

 private:
  Mutex& mutex_;
};

// A value that shares a mutex with others, so that one step can change several of them.
template <class Value, class Mutex>
class GuardedBy {
 public:
  GuardedBy() = default;
  explicit GuardedBy(auto&&... arguments) : value_(std::forward<decltype(arguments)>(arguments)...) {}

  Value& operator[](const Held<Mutex>& /*proof*/) { return value_; }
  const Value& operator[](const Held<Mutex>& /*proof*/) const { return value_; }

 private:
  Value value_{};
};

// A value with a mutex of its own.
template <class Value>
class Guarded {
 public:
  // Points at the value, and holds the mutex for as long as it lives.
  class Access {
   public:
    Access(Value& value, std::unique_lock<std::mutex> lock) : value_(value), lock_(std::move(lock)) {}
    Value* operator->() const { return &value_; }
    Value& operator*() const { return value_; }

   private:
    Value& value_;
    std::unique_lock<std::mutex> lock_;
  };

  Access lock() { return {value_, std::unique_lock(mutex_)}; }
  std::optional<Access> try_lock() {
    std::unique_lock lock(mutex_, std::try_to_lock);
    return lock ? std::optional<Access>(std::in_place, value_, std::move(lock)) : std::nullopt;
  }

 private:
  std::mutex mutex_;
  Value value_{};
};

}  // namespace gpuguard
