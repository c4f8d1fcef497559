#include "shim/books/nvml_view.h"

#include <cstdlib>

#include "policy/visible_devices.h"
#include "shim/books/accounts.h"
#include "shim/books/cards.h"
#include "shim/books/meter.h"

namespace gpuguard {
namespace {

const NvmlCalls& calls() { return books().nvml_calls.get(); }

Card* card_with(std::string_view uuid) {
  Card* card = uuid.empty() ? nullptr : books().cards.load();
  while (card != nullptr && !uuid_matches(uuid, card->facts.name.uuid)) card = card->next;
  return card;
}

int ordinal_without_cuda(int index, std::string_view uuid) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return predicted_ordinal(visible != nullptr ? std::optional<std::string_view>(visible) : std::nullopt,
                           index, uuid);
}

// NVML's total includes the driver's own reserve and CUDA's does not. A fraction is of CUDA's.
Bytes total_as_cuda_has_it(nvmlDevice_t device, Bytes total) {
  nvmlMemory_v2_t memory{};
  memory.version = nvmlMemory_v2;
  return calls().nvmlDeviceGetMemoryInfo_v2(device, &memory) == NVML_SUCCESS ? minus(total, memory.reserved)
                                                                             : total;
}

std::optional<MemoryFigures> shown_of(Card& card, MemoryFigures real) {
  const Bytes used = current_use(card);
  const View view = card.view();
  return view.changes_figures() ? std::optional(view.shown({real.free, card.facts.total}, used))
                                : std::nullopt;
}

}  // namespace

std::optional<MemoryFigures> shown_through_nvml(nvmlDevice_t device, MemoryFigures real) {
  for (Card* card = books().cards; card != nullptr; card = card->next) {
    if (card->nvml_handle == device) return shown_of(*card, real);
  }
  const std::string uuid = calls().uuid_of(device);
  if (Card* card = card_with(uuid)) {
    // A handle keeps its meaning only while NVML stays open, which our reader sees to.
    if (books().nvml.peek() != nullptr) card->nvml_handle = device;
    return shown_of(*card, real);
  }
  const bool has_cuda_started = books().cards != nullptr;
  const int index = calls().index_of(device);
  const CardName name{has_cuda_started ? -1 : ordinal_without_cuda(index, uuid), uuid, index};
  real.total = total_as_cuda_has_it(device, real.total);
  const auto share = share_on(name, real.total);
  Budget budget(kUnlimited);
  if (share) budget.share_through(*share);
  const Bytes used = budget.used_by_job(/*forgets_the_dead=*/true);
  const View view = View::of(session().settings, budget.limit(), real.total);
  return view.changes_figures() ? std::optional(view.shown(real, used)) : std::nullopt;
}

}  // namespace gpuguard
