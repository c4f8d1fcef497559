// Whether the driver and the card can run what the program was built for.
#include <array>

#include "diagnosis/rules/rules.h"

namespace gpuguard::diagnosis {
namespace {

std::string driver_for(const Version& cuda) {
  switch (cuda.parts[0]) {  // clang-format off
    case 9: return "396 or later";
    case 10: return "440 or later";
    case 11: return "450.80 or later";
    case 12: return "525.60 or later";
    case 13: return "580 or later";
    default: return "that supports it";
  }  // clang-format on
}

std::string this_card(const Facts& facts) {
  const auto& capability = facts.incident.compute_capability;
  return capability ? "this card (compute capability " + capability->text + ")" : "this card";
}

Answer driver_too_old(const Facts& facts) {
  const Incident& incident = facts.incident;
  if (!incident.needed_cuda || !incident.driver_cuda ||
      !is_too_new(*incident.needed_cuda, *incident.driver_cuda))
    return {};
  return Verdict{kCertain,
                 fmt::format("{} needs CUDA {}, but the driver supports {}", incident.needed_by,
                             incident.needed_cuda->text, incident.driver_cuda->text),
                 fmt::format("install a build for CUDA {}, or a driver {}", incident.driver_cuda->parts[0],
                             driver_for(*incident.needed_cuda))};
}

Answer ptx_too_new(const Facts& facts) {
  if (!failed_with(facts, 222)) return {};
  const std::string supported =
      facts.incident.driver_cuda ? "CUDA " + facts.incident.driver_cuda->text : "the driver's CUDA";
  return Verdict{kCertain,
                 fmt::format("the code has no binary for {}, and its PTX is from a toolkit newer than {}",
                             this_card(facts), supported),
                 "upgrade the driver, or compile for this card: nvcc -arch=native"};
}

Answer no_binary(const Facts& facts) {
  if (!failed_with(facts, 209)) return {};
  return Verdict{kCertain, "the code was not compiled for " + this_card(facts),
                 "install a build that supports this card, or compile for it: nvcc -arch=native"};
}

Answer cudnn_architecture(const Facts& facts) {
  const Incident& incident = facts.incident;
  if (!incident.cudnn || incident.cudnn->parts < std::array{9, 11, 0, 0} || !incident.compute_capability ||
      incident.compute_capability->parts >= std::array{7, 5, 0, 0}) {
    return {};
  }
  return Verdict{kCertain,
                 fmt::format("cuDNN {} does not support {}", incident.cudnn->text, this_card(facts)),
                 "pip install 'nvidia-cudnn-cu12<9.11'"};
}

constexpr std::array kRules{
    Rule{"driver-too-old", driver_too_old}, Rule{"ptx-newer-than-driver", ptx_too_new},
    Rule{"gpu-arch-not-in-binary", no_binary}, Rule{"cudnn-arch-unsupported", cudnn_architecture}};

}  // namespace

std::span<const Rule> compatibility_rules() { return kRules; }

}  // namespace gpuguard::diagnosis
