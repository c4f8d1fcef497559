// Memory figures, through CUDA and through NVML.
#pragma once

#include <limits>

#include "shim/books/accounts.h"
#include "shim/books/cards.h"
#include "shim/books/meter.h"
#include "shim/books/nvml_view.h"
#include "shim/loader/hook.h"

namespace gpuguard::hooks {

// The oldest ABIs have 32-bit sizes.
template <class Size>
void store_clamped(Size* into, Bytes value) {
  if (into != nullptr) *into = static_cast<Size>(std::min<Bytes>(value, std::numeric_limits<Size>::max()));
}

CUresult get_memory_info(auto real, auto* free, auto* total) {
  const CUresult result = real(free, total);
  const Context* context = result == CUDA_SUCCESS ? current_context() : nullptr;
  if (context == nullptr) return result;
  Card& card = *context->card;
  const Bytes used = current_use(card);
  // A paged arena is promised memory that the card has not yet counted.
  if (!card.view().changes_figures() && session().settings.growth != Growth::paged) return result;
  const MemoryFigures shown = card.view().shown({free != nullptr ? *free : 0, card.facts.total}, used);
  store_clamped(free, shown.free);
  store_clamped(total, shown.total);
  return result;
}

CUresult get_total_memory(auto real, auto* total, CUdevice device) {
  const CUresult result = real(total, device);
  Card* card = result == CUDA_SUCCESS ? card_at(device) : nullptr;
  if (card != nullptr) follow_job_limit(*card);
  if (card != nullptr && card->view().changes_figures()) {
    store_clamped(total, card->view().shown({0, card->facts.total}, 0).total);
  }
  return result;
}

nvmlReturn_t get_nvml_memory(auto real, nvmlDevice_t device, auto* memory) {
  const nvmlReturn_t result = real(device, memory);
  const OwnCalls own(Api::driver);
  const auto shown =
      result == NVML_SUCCESS ? shown_through_nvml(device, {memory->free, memory->total}) : std::nullopt;
  if (!shown) return result;
  memory->total = shown->total;
  memory->free = shown->free;
  memory->used = shown->total - shown->free;
  if constexpr (requires { memory->reserved; }) memory->reserved = 0;
  return result;
}

}  // namespace gpuguard::hooks
