// Which cuDNN the loaded frameworks were built for, from their packages' metadata.
#include <algorithm>
#include <array>

#include "diagnosis/probes/probes.h"
#include "policy/base/files.h"
#include "policy/base/text.h"

namespace gpuguard::diagnosis {
namespace {

struct Package {
  const char* name;
  const char* folder;
  const char* wheel;
  const char* conda;
};

constexpr std::array kPackages{
    Package{"PyTorch", "/torch/", "torch-*.dist-info/METADATA", "pytorch-[0-9]*.json"},
    Package{"TensorFlow", "/tensorflow/", "tensorflow-*.dist-info/METADATA", "tensorflow-base-[0-9]*.json"},
    Package{"JAX", "/jaxlib/", "jax_cuda*_plugin-*.dist-info/METADATA", "jaxlib-[0-9]*.json"}};

// From "Requires-Dist: nvidia-cudnn-cu12<10,>=9.3.0.75", or from conda's "cudnn >=9.10.2.21,<10.0a0".
std::optional<Version> required_cudnn(const std::string& metadata) {
  for (const auto untrimmed : split(metadata, '\n')) {
    const auto line = cleaned(untrimmed);
    if (!line.starts_with("Requires-Dist: nvidia-cudnn") && !line.starts_with("\"cudnn ") &&
        !line.starts_with("\"libcudnn "))
      continue;
    const auto bound = std::min(line.find("=="), line.find(">="));
    if (bound < line.find(';')) return Version::find(line.substr(bound));
  }
  return std::nullopt;
}

}  // namespace

std::vector<Framework> probe_frameworks(const std::vector<std::string>& mapped) {
  std::vector<Framework> frameworks;
  for (const Package& package : kPackages) {
    const auto library =
        std::ranges::find_if(mapped, [&](const auto& path) { return contains(path, package.folder); });
    if (library == mapped.end()) continue;
    const std::string site = library->substr(0, library->rfind(package.folder));
    auto sources = matching(site + "/../../../conda-meta", package.conda);
    std::ranges::copy(matching(site, package.wheel), std::back_inserter(sources));
    for (const std::string& source : sources) {
      if (const auto version = required_cudnn(read_file(source).value_or(""))) {
        frameworks.push_back({package.name, *version, resolved(source)});
        break;
      }
    }
  }
  return frameworks;
}

}  // namespace gpuguard::diagnosis
