#include "policy/settings/site_file.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <utility>

#include "policy/base/text.h"

namespace gpuguard {
namespace {

constexpr auto kNone = std::string_view::npos;
constexpr std::string_view kBlanks = " \t";

// The first position outside quotes that `matches`, or the size.
std::size_t find_unquoted(std::string_view text, auto matches) {
  char quote = 0;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (quote == 0 && matches(i)) return i;
    if (c == '"' || c == '\'') quote = quote == 0 ? c : quote == c ? '\0' : quote;
  }
  return text.size();
}

bool starts_word(std::string_view text, std::size_t at) {
  return at == 0 || kBlanks.find(text[at - 1]) != kNone;
}

std::string_view without_export(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kBlanks), text.size()));
  return text.starts_with("export ") || text.starts_with("export\t") ? without_export(text.substr(6)) : text;
}

bool starts_with_assignment(std::string_view text) {
  const std::string statement = lower_case(without_export(text));
  const auto key_end = statement.find_first_not_of("abcdefghijklmnopqrstuvwxyz_");
  const auto equals = statement.find_first_not_of(kBlanks, key_end);
  return key_end != 0 && equals != kNone && statement[equals] == '=';
}

// That includes a further entry of a list, such as 1=4G.
bool may_be_a_setting(std::string_view text) {
  const auto first_word = cleaned(text).substr(0, cleaned(text).find_first_of(kBlanks));
  return starts_with_assignment(text) || (contains(first_word, "=") && !first_word.starts_with('='));
}

// A # starts a comment as it does in a shell, and a ; as it does in an INI file.
std::string_view without_comment(std::string_view line) {
  const auto start = find_unquoted(line, [&](std::size_t at) {
    const bool ends_word = at + 1 == line.size() || kBlanks.find(line[at + 1]) != kNone;
    return line[at] == ';' ? starts_word(line, at) || ends_word : line[at] == '#' && starts_word(line, at);
  });
  const auto kept = line.substr(0, start);
  if (start < line.size() && line[start] == ';' && !cleaned(kept).empty() &&
      may_be_a_setting(line.substr(start + 1)))
    throw BadValue(
        "what follows the ; may be a setting or a comment; give it a line of its own, or start it with #");
  return kept;
}

std::string variable_for(std::string_view key) {
  std::string name(cleaned(without_export(key)));
  for (char& c : name) c = c >= 'a' && c <= 'z' ? static_cast<char>(c - 'a' + 'A') : c;
  return name.starts_with("GPUGUARD_") ? name : "GPUGUARD_" + name;
}

class Reader {
 public:
  // As in a shell, a line can hold several assignments.
  void read_line(std::string_view line) {
    for (line = cleaned(without_comment(line)); !line.empty();) {
      const auto equals = line.find('=');
      if (equals == kNone) throw BadValue("it is not KEY=VALUE (example: GPUGUARD_LIMIT=8G)");
      const auto rest = line.substr(equals + 1);
      const auto end = find_unquoted(rest, [&](std::size_t at) {
        return at != 0 && starts_word(rest, at) && starts_with_assignment(rest.substr(at));
      });
      assign(variable_for(line.substr(0, equals)), std::string(cleaned(rest.substr(0, end))));
      line = rest.substr(end);
    }
  }

  Site site;

 private:
  void assign(const std::string& name, std::string value) {
    if (contains(lower_case(value), "limit="))
      throw BadValue(fmt::format("the limit has become part of {:.200}; give it a line of its own", name));
    if (name == "GPUGUARD_EXEMPT") return add_exempt(std::move(value));
    if (name == "GPUGUARD_LIMIT" && value.empty())
      throw BadValue("GPUGUARD_LIMIT has no value; give it one, such as 8G, or remove the line for no limit");
    if (!seen_.insert(name).second) throw BadValue(fmt::format("{:.200} is set twice", name));
    Settings& settings = site.settings;
    apply_setting(name, value, settings);
    // A misspelt limit would leave every user without one.
    std::ranges::move(std::exchange(settings.warnings, {}), std::back_inserter(settings.errors));
  }

  // A word that no account could be called starts a remark, whose other words must exempt nobody.
  void add_exempt(std::string list) {
    std::ranges::replace_if(list, [](char c) { return c == ',' || c == '\t'; }, ' ');
    for (const auto word : split(list, ' ')) {
      const auto user = cleaned(word);
      if (user.starts_with('-') || user == "\\" || user == "%" ||
          user.find_first_of("!#&()/:;<=>[]{|}") != kNone)
        throw BadValue(
            fmt::format("\"{:.200}\" is not a user's name or uid; start a comment with \" #\"", user));
      if (!user.empty()) site.exempt.emplace_back(user);
    }
  }

  std::set<std::string> seen_;
};

}  // namespace

Site parse_site(std::string_view text) {
  Reader reader;
  Settings& settings = reader.site.settings;
  auto& errors = settings.errors;
  if (text.size() > kLargestSiteFile)
    errors.push_back(fmt::format("{} is larger than {}", kSiteFile, format_bytes(kLargestSiteFile)));
  if (errors.empty() && text.find('\0') != kNone)
    errors.push_back(fmt::format("{} is not UTF-8 text", kSiteFile));
  if (!errors.empty()) return reader.site;
  if (text.starts_with("\ufeff")) text.remove_prefix(3);

  for (std::size_t number = 1; !text.empty(); ++number) {
    const auto line = text.substr(0, text.find_first_of("\r\n"));
    text.remove_prefix(line.size());
    text.remove_prefix(text.starts_with("\r\n") ? 2 : std::min<std::size_t>(text.size(), 1));
    const std::size_t earlier_errors = errors.size();
    try {
      reader.read_line(line);
    } catch (const BadValue& problem) {
      errors.emplace_back(problem.what());
    }
    for (std::size_t i = earlier_errors; i < errors.size(); ++i)
      errors[i] = fmt::format("{}, line {}: {}", kSiteFile, number, errors[i]);
  }
  settings.site_limit = std::exchange(settings.limit, {}).by_nvml_index();
  settings.site_scope = settings.scope;
  settings.site_job = settings.job;
  settings.site_state_folder = settings.state_folder;
  return reader.site;
}

}  // namespace gpuguard
