#include "shim/tracking/cards.h"

namespace gpuguard {
namespace {

// From CUDA 13.4: a part of one device, whose ordinal is the low byte of the id.
constexpr int kLocalityDomain = 6;

}  // namespace

Card* Cards::learn(CUdevice ordinal, Outbox& events) {
  auto facts = cuda_.facts_of(ordinal);
  if (!facts) return nullptr;
  if (accounts_.need_nvml_index(events)) facts->name.index = cuda_.nvml().index(facts->name.uuid);
  auto share = accounts_.share_on(facts->name, facts->total, events);
  Card* card = nullptr;
  {
    const Locked locked(lock_);
    if (Card* earlier = known(ordinal)) return earlier;
    auto& longer = lists_[locked].emplace_back(all().begin(), all().end());
    card = &cards_[locked].emplace_back(*facts, longer.size(), settings_, std::move(share), locked);
    longer.push_back(card);
    list_.store(&longer, std::memory_order_release);
  }
  if (card->slot == 0 && card->is_measured) accounts_.record_membership();
  events.add(CardFound{&card->facts, card->view()});
  return card;
}

Card* Cards::at(const CUmemLocation& location, Outbox& events) {
  const int type = static_cast<int>(location.type);
  if (type == kLocalityDomain) return at(location.id & 0xff, events);
  return type == CU_MEM_LOCATION_TYPE_DEVICE ? at(location.id, events) : nullptr;
}

Card* Cards::integrated() const {
  const auto cards = all();
  const auto found = std::ranges::find_if(cards, [](const Card* card) { return card->facts.is_integrated; });
  return found != cards.end() ? *found : nullptr;
}

std::optional<std::vector<CardName>> Cards::survey(Outbox& events) {
  int count = 0;
  if (!all().empty() || cuda_.driver().cuDeviceGetCount(&count) != CUDA_SUCCESS) return std::nullopt;
  std::vector<CardName> names;
  try {
    for (int ordinal = 0; ordinal < count; ++ordinal) {
      if (const Card* card = at(ordinal, events)) names.push_back(card->facts.name);
    }
  } catch (const OwnCallFailed&) {
    return std::nullopt;  // One sick card must not fail cuInit. It is asked again when the program uses it.
  }
  return names;
}

}  // namespace gpuguard
