// Contexts. Their expected size is reserved before the call, and corrected after it.
#pragma once

#include <tuple>

#include "shim/books/cards.h"
#include "shim/books/contexts.h"
#include "shim/books/waiting.h"

namespace gpuguard::hooks {

CUresult destroy_context(auto real, CUcontext handle) {
  ContextDeath death(handle);
  const CUresult result = real(handle);
  if (result == CUDA_SUCCESS) death.finish();
  return result;
}

CUresult attach_context(auto real, CUcontext* attached, unsigned flags) {
  const CUresult result = real(attached, flags);
  if (result == CUDA_SUCCESS) add_attachments(*attached, 1);
  return result;
}

CUresult detach_context(auto real, CUcontext handle) {
  const CUresult result = add_attachments(handle, -1) > 0 ? real(handle) : destroy_context(real, handle);
  if (result != CUDA_SUCCESS) add_attachments(handle, 1);
  return result;
}

// `green` is the green context that the call destroys, if it does.
CUresult let_go_of_primary(auto real, auto argument, CUcontext green = nullptr) {
  ContextDeath death(green);
  const CUresult result = real(argument);
  if (result == CUDA_SUCCESS) death.finish();
  return result;
}

CUresult destroy_green(auto real, CUgreenCtx green) {
  CUcontext handle = nullptr;
  if (green != nullptr) driver().cuCtxFromGreenCtx(&handle, green);
  return let_go_of_primary(real, green, handle);
}

CUresult release_primary(auto real, CUdevice device) {
  Card* card = card_at(device);
  if (card == nullptr || card->primary_retains-- <= 1) return let_go_of_primary(real, device);
  const CUresult result = real(device);
  // Another thread's release has overtaken this one, which may therefore have been the last.
  if (card->primary_retains <= 0) ContextDeath().finish();
  return result;
}

CUresult reset_primary(auto real, CUdevice device) {
  Card* card = card_at(device);
  ContextDeath death;
  const CUresult result = real(device);
  if (result == CUDA_SUCCESS) death.finish(card);
  return result;
}

// `finish` charges the context that `create` made. If that proves too large, `undo` destroys it, and the
// second try knows its size.
CUresult admit_context(Card& card, ContextBirth::Of kind, auto create, auto finish, auto undo) {
  if (!wait_for_room(card)) return CUDA_ERROR_OUT_OF_MEMORY;
  for (int tries = 0; tries < 2; ++tries) {
    ContextBirth birth(card, kind);
    if (!birth) break;
    const CUresult result = create();
    if (result != CUDA_SUCCESS || finish(birth)) return result;
    undo();
  }
  return refuse_context(card);
}

// The forms differ in where the device stands among the arguments after the first.
template <std::size_t DeviceAt>
CUresult create_context(auto real, CUcontext* created, auto... rest) {
  const auto create = [&] { return real(created, rest...); };
  Card* card = created != nullptr ? card_at(std::get<DeviceAt>(std::tuple(rest...))) : nullptr;
  if (card == nullptr) return create();
  return admit_context(
      *card, ContextBirth::Of::created, create,
      [&](ContextBirth& birth) { return birth.finish_created(*created); },
      [&] { destroy_context(driver().cuCtxDestroy_v2, std::exchange(*created, nullptr)); });
}

CUresult with_primary(Card* card, const CUcontext* primary, auto call, auto undo) {
  if (card == nullptr || is_primary_charged(*card)) return call();
  const auto finish = [&](ContextBirth& birth) {
    return birth.finish_primary(primary != nullptr ? *primary : nullptr);
  };
  return admit_context(*card, ContextBirth::Of::primary, call, finish, undo);
}

CUresult retain_primary(auto real, CUcontext* primary, CUdevice device) {
  Card* card = card_at(device);
  const CUresult result = with_primary(
      card, primary, [&] { return real(primary, device); },
      [&] { let_go_of_primary(driver().cuDevicePrimaryCtxRelease, device); });
  if (result == CUDA_SUCCESS && card != nullptr) ++card->primary_retains;
  return result;
}

CUresult create_green(auto real, CUgreenCtx* green, CUdevResourceDesc resources, CUdevice device,
                      unsigned flags) {
  return with_primary(
      card_at(device), nullptr, [&] { return real(green, resources, device, flags); },
      [&] { destroy_green(driver().cuGreenCtxDestroy, std::exchange(*green, nullptr)); });
}

}  // namespace gpuguard::hooks
