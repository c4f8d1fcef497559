// cuDNN and the other libraries above the driver.
#include <algorithm>
#include <array>

#include "diagnosis/rules/rules.h"
#include "policy/base/files.h"

namespace gpuguard::diagnosis {
namespace {

std::string_view major_of(std::string_view path) {
  const auto name = file_name(path);
  const auto rest = name.substr(std::min(name.size(), name.find(".so.") + 4));
  return rest.substr(0, rest.find('.'));
}

// Two mapped parts of one major version that come from different folders or releases.
std::optional<std::string> mixed_pair(const Facts& facts, std::string_view family) {
  std::vector<std::string> parts;
  std::ranges::copy_if(facts.libraries.mapped, std::back_inserter(parts),
                       [&](const auto& path) { return file_name(path).starts_with(family); });
  for (const std::string& one : parts) {
    for (const std::string& other : parts) {
      const auto [version, other_version] =
          std::pair(Version::find(file_name(one)), Version::find(file_name(other)));
      if (major_of(one) == major_of(other) &&
          (folder_of(one) != folder_of(other) || (version && other_version && version != other_version))) {
        return fmt::format("{} and {} are loaded together", one, other);
      }
    }
  }
  return std::nullopt;
}

// The file that the loader could not find, or "".
std::string_view file_not_found(const Facts& facts) {
  const std::string_view error = facts.libraries.loader_error;
  return contains(error, "cannot open shared object") ? file_name(error.substr(0, error.find(": "))) : "";
}

bool is_symbol_error(const Facts& facts, std::string_view about) {
  const std::string& error = facts.libraries.loader_error;
  return contains(error, about) && (contains(error, "symbol") || contains(error, "version `"));
}

Answer too_old(const Facts& facts) {
  const Incident& incident = facts.incident;
  if (!incident.cudnn || incident.stage != Stage::none) return {};
  const auto loaded = fmt::format("cuDNN {} is loaded from {}", incident.cudnn->text, incident.cudnn_path);
  for (const Framework& framework : facts.frameworks) {
    const auto [major, minor] = std::pair(framework.cudnn.parts[0], framework.cudnn.parts[1]);
    if (incident.cudnn->parts[0] == major && incident.cudnn->parts[1] >= minor) continue;
    // A package's pin is not proof of the version that it was compiled with.
    return Verdict{incident.cudnn->parts[0] != major && facts.frameworks.size() == 1,
                   fmt::format("{}, but {} wants {}.{} or a later {}.x, by {}", loaded, framework.name, major,
                               minor, major, framework.source),
                   fmt::format("take that copy off LD_LIBRARY_PATH and LD_PRELOAD, or install cuDNN {}",
                               framework.cudnn.text)};
  }
  if (!incident.was_cudnn_dropped) return {};
  // TensorFlow does that only on a mismatch, but JAX's range is too loose to show one.
  if (!facts.frameworks.empty() && facts.frameworks[0].name != "JAX") return {};
  return Verdict{
      kLikely,
      loaded +
          ", and the program read that version and dropped its handle at once, as TensorFlow does when it "
          "was built for a newer one",
      "install the cuDNN that the framework's own message names, or a build of the framework for this one"};
}

Answer mixed_sublibraries(const Facts& facts) {
  const bool is_reported =
      facts.incident.call == "cudnnCreate" && (facts.incident.code == 1002 || facts.incident.code == 14);
  const bool is_symbol_missing = is_symbol_error(facts, "libcudnn");
  const auto pair = facts.incident.call == "cudnnCreate" || is_symbol_missing ? mixed_pair(facts, "libcudnn")
                                                                              : std::nullopt;
  if (!pair && !is_reported && !is_symbol_missing) return {};
  return Verdict{pair && (is_reported || is_symbol_missing),
                 pair.value_or(is_reported ? "cuDNN reports that its parts have different versions"
                                           : facts.libraries.loader_error),
                 "leave one cuDNN on the library path: take the others off LD_LIBRARY_PATH"};
}

Answer not_found(const Facts& facts) {
  const auto missing = file_not_found(facts);
  if (!missing.starts_with("libcudnn")) return {};
  const auto& copies = facts.libraries.cudnn_copies;
  const auto usable = std::ranges::find(copies, major_of(missing), major_of);
  if (usable != copies.end()) {
    return Verdict{kCertain, fmt::format("{} is not on the library path, though {} exists", missing, *usable),
                   fmt::format("export LD_LIBRARY_PATH={}:$LD_LIBRARY_PATH", shell_word(folder_of(*usable)))};
  }
  const auto major = all_digits(major_of(missing)) ? major_of(missing) : "9";
  return Verdict{
      kCertain, fmt::format("there is no {}{}", missing, copies.empty() ? "" : ", only " + copies[0]),
      fmt::format("install cuDNN {0}, for example: pip install 'nvidia-cudnn-cu12=={0}.*'", major)};
}

Answer dependency_missing(const Facts& facts) {
  const auto wanted = file_name(facts.incident.missing_library);
  const auto missing = file_not_found(facts);
  if (!wanted.starts_with("libcudnn") || missing.empty() || missing.starts_with("libcudnn")) return {};
  return Verdict{kCertain, fmt::format("{} needs {}, which is missing", wanted, missing),
                 fmt::format("install {}, or add its folder to LD_LIBRARY_PATH", missing)};
}

Answer nvjitlink(const Facts& facts) {
  if (!is_symbol_error(facts, "nvJitLink")) return {};
  return Verdict{kCertain,
                 "the libnvJitLink that was found is older than its user: " + facts.libraries.loader_error,
                 "unset LD_LIBRARY_PATH, so that the one installed beside cuSPARSE is found"};
}

Answer cublaslt(const Facts& facts) {
  const bool is_symbol_missing = is_symbol_error(facts, "cublasLt");
  const auto pair = facts.incident.call.starts_with("cublas") ? mixed_pair(facts, "libcublas") : std::nullopt;
  if (!pair && !is_symbol_missing) return {};
  return Verdict{is_symbol_missing,
                 pair.value_or("libcublas and libcublasLt do not match: " + facts.libraries.loader_error),
                 "load both from one install: take the other off LD_LIBRARY_PATH"};
}

constexpr std::array kRules{Rule{"cudnn-not-found", not_found},
                            Rule{"cudnn-dependency-missing", dependency_missing},
                            Rule{"cudnn-mixed-sublibs", mixed_sublibraries},
                            Rule{"cudnn-too-old", too_old},
                            Rule{"nvjitlink-mismatch", nvjitlink},
                            Rule{"cublaslt-mismatch", cublaslt}};

}  // namespace

std::span<const Rule> cudnn_rules() { return kRules; }

}  // namespace gpuguard::diagnosis
