#pragma once

namespace gpuguard {

// One of a library's functions, which returns `Missing` if this version of the library lacks it.
template <class Function, auto Missing>
class Optional {
 public:
  Optional(Function* function = nullptr) : function_(function) {}

  template <class... Args>
  auto operator()(Args... args) const {
    return function_ != nullptr ? function_(args...) : Missing;
  }

 private:
  Function* function_;
};

}  // namespace gpuguard
