// Finding and starting the driver.
#pragma once

#include "shim/books/cards.h"
#include "shim/loader/resolver.h"

namespace gpuguard::hooks {

auto forward(auto real, auto... args) { return real(args...); }

CUresult get_proc_address(auto real, const char* base, void** entry_point, int version, cuuint64_t flags,
                          auto... status) {
  const CUresult result = real(base, entry_point, version, flags, status...);
  if (result != CUDA_SUCCESS || base == nullptr || entry_point == nullptr || *entry_point == nullptr)
    return result;
  const auto resolve_at = [&](int other_version) {
    void* other = nullptr;
    real(base, &other, other_version, flags, decltype(status){}...);
    return other;
  };
  *entry_point = hooked_entry_point(base, version, flags, *entry_point, std::cref(resolve_at));
  return result;
}

CUresult init(auto real, unsigned flags) {
  if (!session().settings.errors.empty()) return CUDA_ERROR_INVALID_VALUE;
  const CUresult result = real(flags);
  if (result == CUDA_SUCCESS) survey_cards();
  return result;
}

}  // namespace gpuguard::hooks
