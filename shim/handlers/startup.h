// Finding and starting the driver.
#pragma once

#include <unistd.h>

#include "shim/session/session.h"

namespace gpuguard::hooks {

auto forward(const Call& /*call*/, auto real, auto... args) { return real(args...); }

// A child that was given fewer cards than its parent has mistyped nothing.
inline void warn_of_unknown_cards(const Call& call, std::span<const CardName> cards) {
  if (call.session.chain.innermost_job().job.numbering != numbering_in(environ)) return;
  for (const auto& warning : call.session.settings.limit.mismatches(cards))
    call.events.add(Notice{LogLevel::warn, "setting", warning});
}

CUresult init(const Call& call, auto real, unsigned flags) {
  if (!call.session.settings.errors.empty()) return CUDA_ERROR_INVALID_VALUE;
  const CUresult result = real(flags);
  if (const auto cards = result == CUDA_SUCCESS ? call.tracking.cards.survey(call.events) : std::nullopt)
    warn_of_unknown_cards(call, *cards);
  return result;
}

}  // namespace gpuguard::hooks
