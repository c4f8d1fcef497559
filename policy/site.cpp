#include "policy/site.h"

#include <fmt/format.h>
#include <pwd.h>
#include <sys/auxv.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <set>
#include <system_error>
#include <utility>

#include "policy/files.h"
#include "policy/text.h"

namespace gpuguard {
namespace {

constexpr unsigned kFirstPersonsUid = 1000;

// As in a shell, a # starts a comment only at the start of a word and outside quotes.
std::string_view without_comment(std::string_view line) {
  char quote = 0;
  for (std::size_t i = 0; i < line.size(); ++i) {
    const char c = line[i];
    if (quote == 0 && c == '#' && (i == 0 || line[i - 1] == ' ' || line[i - 1] == '\t'))
      return line.substr(0, i);
    if (c == '"' || c == '\'') quote = quote == 0 ? c : quote == c ? '\0' : quote;
  }
  return line;
}

std::string variable_for(std::string_view key) {
  if (key.starts_with("export ") || key.starts_with("export\t")) key.remove_prefix(6);
  std::string name(cleaned(key));
  for (char& c : name) c = c >= 'a' && c <= 'z' ? static_cast<char>(c - 'a' + 'A') : c;
  return name.starts_with("GPUGUARD_") ? name : "GPUGUARD_" + name;
}

void read_line(std::string_view line, std::set<std::string>& seen, Site& into) {
  Settings& settings = into.settings;
  const auto equals = line.find('=');
  if (equals == std::string_view::npos) {
    settings.errors.emplace_back("it is not KEY=VALUE (example: GPUGUARD_LIMIT=8G)");
    return;
  }
  const std::string name = variable_for(line.substr(0, equals));
  std::string value(cleaned(line.substr(equals + 1)));
  if (name == "GPUGUARD_EXEMPT") {
    std::ranges::replace(value, ',', ' ');
    for (const auto user : split(value, ' ')) {
      if (!cleaned(user).empty()) into.exempt.emplace_back(cleaned(user));
    }
    return;
  }
  if (!seen.insert(name).second) settings.errors.push_back(fmt::format("{:.200} is set twice", name));
  apply_setting(name, value, settings);
  // A misspelt limit would leave every user without one.
  std::ranges::move(std::exchange(settings.warnings, {}), std::back_inserter(settings.errors));
}

Settings site_settings(std::string (*user_name)()) {
  if (getuid() < kFirstPersonsUid) return {};
  const auto text = read_file(kSiteFile, kLargestSiteFile + 1);
  Site site;
  if (!text && errno != ENOENT)
    site.settings.errors.push_back(
        fmt::format("cannot read {}: {}", kSiteFile, std::generic_category().message(errno)));
  if (text) site = parse_site(*text);
  const bool is_exempt =
      !site.exempt.empty() && (std::ranges::count(site.exempt, std::to_string(getuid())) > 0 ||
                               std::ranges::count(site.exempt, user_name()) > 0);
  return is_exempt ? Settings{} : site.settings;
}

}  // namespace

Site parse_site(std::string_view text) {
  Site site;
  auto& errors = site.settings.errors;
  if (text.size() > kLargestSiteFile)
    errors.push_back(fmt::format("{} is larger than {}", kSiteFile, format_bytes(kLargestSiteFile)));
  if (errors.empty() && text.find('\0') != std::string_view::npos)
    errors.push_back(fmt::format("{} is not UTF-8 text", kSiteFile));
  if (!errors.empty()) return site;
  if (text.starts_with("\ufeff")) text.remove_prefix(3);

  std::set<std::string> seen;
  std::size_t number = 0;
  for (const auto line : split(text, contains(text, "\n") ? '\n' : '\r')) {
    ++number;
    const std::size_t earlier_errors = errors.size();
    if (const auto statement = cleaned(without_comment(line)); !statement.empty())
      read_line(statement, seen, site);
    for (std::size_t i = earlier_errors; i < errors.size(); ++i)
      errors[i] = fmt::format("{}, line {}: {}", kSiteFile, number, errors[i]);
  }
  site.settings.site_limit = std::exchange(site.settings.limit, {}).by_nvml_index();
  site.settings.site_state_folder = site.settings.state_folder;
  return site;
}

Settings load_settings(const char* const* environment, std::string (*user_name)()) {
  if (getauxval(AT_SECURE) == 0) return read_settings(environment, site_settings(user_name));
  Settings settings = site_settings(user_name);
  settings.log_file = settings.trace = "";
  settings.may_write_files = false;
  return settings;
}

std::string own_user_name() {
  std::vector<char> buffer(16 * kKiB);
  passwd entry{};
  passwd* found = nullptr;
  getpwuid_r(getuid(), &entry, buffer.data(), buffer.size(), &found);
  return found != nullptr ? found->pw_name : "";
}

}  // namespace gpuguard
