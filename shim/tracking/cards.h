// The cards that this process has met.
#pragma once

#include <list>
#include <span>

#include "shim/tracking/accounts.h"
#include "shim/tracking/card.h"

namespace gpuguard {

inline bool is_host(const CUmemLocation& location) {
  return location.type >= CU_MEM_LOCATION_TYPE_HOST &&
         location.type <= CU_MEM_LOCATION_TYPE_HOST_NUMA_CURRENT;
}

class Cards {
 public:
  Cards(SpinLock& lock, Cuda& cuda, Accounts& accounts, const Settings& settings)
      : lock_(lock), cuda_(cuda), accounts_(accounts), settings_(settings) {}

  // Reading the list takes no lock, since a longer one replaces it and the old one is kept.
  [[nodiscard]] std::span<Card* const> all() const {
    const auto* list = list_.load(std::memory_order_acquire);
    return list != nullptr ? std::span(*list) : std::span<Card* const>();
  }

  // Null if the driver knows no such device. Throws OwnCallFailed.
  Card* at(CUdevice ordinal, Outbox& events) {
    Card* card = known(ordinal);
    return card != nullptr ? card : learn(ordinal, events);
  }
  // Null for a location on the host.
  Card* at(const CUmemLocation& location, Outbox& events);
  // The GPU whose memory is also the host's, if there is one.
  [[nodiscard]] Card* integrated() const;

  // After cuInit: learns every card. Returns their names, unless that was done before or has failed.
  std::optional<std::vector<CardName>> survey(Outbox& events);

  // The number of calls under way that may free memory which is still charged.
  int& releases_under_way(const Locked& locked) { return releases_[locked]; }
  // A number for an allocation in the trace.
  std::uint64_t next_serial(const Locked& locked) { return ++last_serial_[locked]; }

 private:
  [[nodiscard]] Card* known(CUdevice ordinal) const {
    for (Card* card : all()) {
      if (card->ordinal() == ordinal) return card;
    }
    return nullptr;
  }
  Card* learn(CUdevice ordinal, Outbox& events);

  SpinLock& lock_;
  Cuda& cuda_;
  Accounts& accounts_;
  const Settings& settings_;
  std::atomic<const std::vector<Card*>*> list_ = nullptr;
  UnderLock<std::list<Card>> cards_;
  UnderLock<std::list<std::vector<Card*>>> lists_;
  UnderLock<int> releases_;
  UnderLock<std::uint64_t> last_serial_;
};

}  // namespace gpuguard
