#include "shim/tracking/nvml_view.h"

#include <cstdlib>

#include "policy/settings/visible_devices.h"

namespace gpuguard {
namespace {

int ordinal_without_cuda(int index, std::string_view uuid) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return predicted_ordinal(visible != nullptr ? std::optional<std::string_view>(visible) : std::nullopt,
                           index, uuid);
}

}  // namespace

// Null if CUDA has not started here, or does not show the card.
Card* NvmlView::card_behind(nvmlDevice_t device) {
  if (const Locked locked(tracking_.lock); known_[locked].contains(device)) return known_[locked].at(device);
  const std::string uuid = tracking_.cuda.nvml_calls().uuid_of(device);
  for (Card* card : tracking_.cards.all()) {
    if (uuid.empty() || !uuid_matches(uuid, card->facts.name.uuid)) continue;
    // A handle keeps its meaning only while NVML stays open, which our reader sees to.
    if (tracking_.cuda.has_started_nvml()) known_[Locked(tracking_.lock)][device] = card;
    return card;
  }
  return nullptr;
}

std::optional<MemoryFigures> NvmlView::shown_without_cuda(nvmlDevice_t device, MemoryFigures real,
                                                          Outbox& events) {
  const NvmlCalls& calls = tracking_.cuda.nvml_calls();
  const std::string uuid = calls.uuid_of(device);
  const int index = calls.index_of(device);
  const CardName name{tracking_.cards.all().empty() ? ordinal_without_cuda(index, uuid) : -1, uuid, index};
  real.total = minus(real.total, calls.reserve_of(device));  // A fraction is of CUDA's total.
  const auto share = tracking_.accounts.share_on(name, real.total, events);
  Budget budget(kUnlimited);
  if (share) {
    share->begin_sweep().run();
    budget.share_through(*share);
  }
  const Bytes used = budget.used_by_job();
  const View view = View::of(settings_, budget.limit(), real.total);
  return view.changes_figures() ? std::optional(view.shown(real, used)) : std::nullopt;
}

std::optional<MemoryFigures> NvmlView::shown(nvmlDevice_t device, MemoryFigures real, Outbox& events) {
  Card* card = card_behind(device);
  if (card == nullptr) return shown_without_cuda(device, real, events);
  const Bytes used = tracking_.meter.current_use(*card, events);
  const View view = card->view();
  return view.changes_figures() ? std::optional(view.shown({real.free, card->facts.total}, used))
                                : std::nullopt;
}

}  // namespace gpuguard
