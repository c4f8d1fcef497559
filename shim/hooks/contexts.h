// Contexts. Their cost is known only afterwards, so one is refused only if the limit is passed already.
#pragma once

#include <tuple>

#include "shim/books/cards.h"
#include "shim/books/contexts.h"
#include "shim/books/waiting.h"

namespace gpuguard::hooks {

// The forms differ in where the device stands among the arguments after the first.
template <std::size_t DeviceAt>
CUresult create_context(auto real, CUcontext* created, auto... rest) {
  Card* card = card_at(std::get<DeviceAt>(std::tuple(rest...)));
  if (card == nullptr) return real(created, rest...);
  if (!wait_for_room(*card) || !has_room_for_context(*card)) return CUDA_ERROR_OUT_OF_MEMORY;
  ContextBirth birth(*card);
  const CUresult result = real(created, rest...);
  if (result == CUDA_SUCCESS) birth.finish_created(*created);
  return result;
}

CUresult with_primary(Card* card, const CUcontext* primary, auto call) {
  if (card == nullptr || is_primary_charged(*card)) return call();
  if (!wait_for_room(*card) || !has_room_for_context(*card)) return CUDA_ERROR_OUT_OF_MEMORY;
  ContextBirth birth(*card);
  const CUresult result = call();
  if (result == CUDA_SUCCESS) birth.finish_primary(primary != nullptr ? *primary : nullptr);
  return result;
}

CUresult retain_primary(auto real, CUcontext* primary, CUdevice device) {
  Card* card = card_at(device);
  const CUresult result = with_primary(card, primary, [&] { return real(primary, device); });
  if (result == CUDA_SUCCESS && card != nullptr) ++card->primary_retains;
  return result;
}

CUresult create_green(auto real, CUgreenCtx* green, CUdevResourceDesc resources, CUdevice device,
                      unsigned flags) {
  return with_primary(card_at(device), nullptr, [&] { return real(green, resources, device, flags); });
}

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

CUresult let_go_of_primary(auto real, auto device_or_green_context) {
  ContextDeath death;
  const CUresult result = real(device_or_green_context);
  if (result == CUDA_SUCCESS) death.finish();
  return result;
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

}  // namespace gpuguard::hooks
