// The site's rules as the commands show them.
#pragma once

#include "policy/accounts/site_watch.h"
#include "policy/queue/gauge.h"
#include "policy/settings/site.h"

namespace gpuguard::cli {

bool has_site_file();

// What stops CUDA for a person, though root may be able to read past it.
std::vector<std::string> errors_for_everyone(const Site& site, const std::string& path);

MachinesCards machine_with(std::span<const queue::Gauge> cards);
Ceiling fitted(const Ceiling& ceiling, std::span<const queue::Gauge> cards);

// "you may hold 4 GiB on each card, and 12 GiB over all of them"
std::string own_ceiling_in_words();

// Says on stderr if a ceiling is below a limit on any visible card.
void say_if_below(const Limit& limit, const std::optional<Ceiling>& ceiling,
                  std::span<const queue::Gauge> cards);

}  // namespace gpuguard::cli
