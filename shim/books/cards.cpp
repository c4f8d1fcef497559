#include "shim/books/cards.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include "shim/books/accounts.h"
#include "shim/books/contexts.h"

namespace gpuguard {
namespace {

// From CUDA 13.4: a part of one device, whose ordinal is the low byte of the id.
constexpr int kLocalityDomain = 6;

// With these codes the program's own call is bound to fail too, and so takes no memory.
bool dooms_the_call(CUresult code) {
  return code == CUDA_ERROR_INVALID_DEVICE || code == CUDA_ERROR_NOT_INITIALIZED ||
         code == CUDA_ERROR_DEINITIALIZED || code == CUDA_ERROR_INVALID_CONTEXT ||
         code == CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

Card* known_card(CUdevice ordinal) {
  Card* card = books().cards.load(std::memory_order_acquire);
  while (card != nullptr && card->ordinal() != ordinal) card = card->next;
  return card;
}

void report_policy(const Card& card) {
  const View view = card.view();
  std::string message =
      fmt::format("{} ({}, {}): {}", label(card), card.facts.name.uuid, format_bytes(card.facts.total),
                  view.is_limited() ? "limit " + format_bytes(view.limit) : "no limit");
  if (view.headroom != 0)
    message += fmt::format(", headroom {} hidden from the figures", format_bytes(view.headroom));
  Event event{LogLevel::info,
              "policy",
              message,
              {{"gpu", std::int64_t{card.ordinal()}}, {"headroom", view.headroom}}};
  if (view.is_limited()) event.fields.emplace_back("limit", view.limit);
  session().log.write(event);
}

[[gnu::noinline]] Card* learn_card(CUdevice ordinal) {
  std::size_t total = 0;
  if (!answered(driver().cuDeviceTotalMem_v2(&total, ordinal))) return nullptr;
  const Settings& settings = session().settings;
  const std::string uuid = uuid_of(ordinal);
  const bool needs_index = keeps_accounts() && accounts().chain.needs_nvml_index();
  const CardFacts facts{
      .name = {ordinal, uuid, needs_index ? books().nvml.get().index(uuid) : -1},
      .total = total,
      .resident_threads = attribute_of(ordinal, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) *
                          attribute_of(ordinal, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR),
      .is_integrated = attribute_of(ordinal, CU_DEVICE_ATTRIBUTE_INTEGRATED) != 0,
      .can_page = attribute_of(ordinal, CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS) != 0};
  auto fresh = std::make_unique<Card>(facts, settings, share_on(facts.name, facts.total));
  {
    const Locked locked(books().lock);
    if (Card* earlier = known_card(ordinal)) return earlier;
    fresh->next = books().cards;
    books().cards = fresh.get();
  }
  Card* card = fresh.release();
  if (card->next == nullptr) record_membership();
  report_policy(*card);
  return card;
}

}  // namespace

bool answered(CUresult code) {
  if (code != CUDA_SUCCESS && !dooms_the_call(code)) throw OwnCallFailed(code);
  return code == CUDA_SUCCESS;
}

std::string uuid_of(CUdevice device) {
  CUuuid uuid{};
  // Only the second form tells MIG instances apart. Drivers before 9.2 have neither.
  if (driver().cuDeviceGetUuid_v2(&uuid, device) != CUDA_SUCCESS &&
      driver().cuDeviceGetUuid(&uuid, device) != CUDA_SUCCESS) {
    return "";
  }
  std::string text = "GPU";
  for (int i = 0; i < 16; ++i) {
    const bool starts_group = i == 0 || (i >= 4 && i <= 10 && i % 2 == 0);
    text += fmt::format("{}{:02x}", starts_group ? "-" : "", static_cast<unsigned char>(uuid.bytes[i]));
  }
  return text;
}

Bytes attribute_of(CUdevice device, CUdevice_attribute attribute) {
  int value = 0;
  return driver().cuDeviceGetAttribute(&value, attribute, device) == CUDA_SUCCESS ? static_cast<Bytes>(value)
                                                                                  : 0;
}

Card* card_at(CUdevice ordinal) {
  Card* card = known_card(ordinal);
  return card != nullptr ? card : learn_card(ordinal);
}

Card* card_at(const CUmemLocation& location) {
  const int type = static_cast<int>(location.type);
  if (type == kLocalityDomain) return card_at(location.id & 0xff);
  return type == CU_MEM_LOCATION_TYPE_DEVICE ? card_at(location.id) : nullptr;
}

Card* integrated_card() {
  Card* card = books().cards;
  while (card != nullptr && !card->facts.is_integrated) card = card->next;
  return card;
}

void survey_cards() {
  int count = 0;
  if (books().cards != nullptr || driver().cuDeviceGetCount(&count) != CUDA_SUCCESS) return;
  std::vector<CardName> names;
  try {
    for (int ordinal = 0; ordinal < count; ++ordinal) {
      if (const Card* card = card_at(ordinal)) names.push_back(card->facts.name);
    }
  } catch (const OwnCallFailed&) {
    return;  // One sick card must not fail cuInit. It is asked again when the program uses it.
  }
  // A child that was given fewer cards than its parent has mistyped nothing.
  if (session().chain.innermost_job().job.numbering != numbering_in(environ)) return;
  for (const auto& warning : session().settings.limit.mismatches(names)) {
    session().log.say(LogLevel::warn, "setting", warning);
  }
}

void report_peaks() {
  if (!session().log.shows(LogLevel::info)) return;
  for (const Card* card = books().cards; card != nullptr; card = card->next) {
    const Bytes peak = card->budget.peak();
    if (peak == 0) continue;
    const auto of_limit =
        card->view().is_limited() ? " of its limit of " + format_bytes(card->view().limit) : "";
    session().log.write({LogLevel::info,
                         "peak",
                         fmt::format("{} peaked at {}{}", label(*card), format_bytes(peak), of_limit),
                         {{"gpu", std::int64_t{card->ordinal()}}, {"peak", peak}}});
  }
}

Context* look_up_context(CUcontext handle) {
  if (handle == nullptr) return nullptr;
  const std::uint64_t generation = context_generation;
  Context* context = created_context(handle);
  if (context == nullptr) {
    const Visit visit(handle);
    CUdevice device = 0;
    Card* card = answered(driver().cuCtxGetDevice(&device)) ? card_at(device) : nullptr;
    if (card == nullptr) return nullptr;
    context = &card->primary;
    ContextBirth::unseen(*card).finish_primary(handle);
  }
  recent_context = {handle, generation, context};
  return context;
}

std::string label(const Card& card) { return fmt::format("GPU {}", card.ordinal()); }

}  // namespace gpuguard
