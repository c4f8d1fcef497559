// Did libcuda load, which file is it, and does it match the kernel module?
#include <algorithm>
#include <array>

#include "diagnosis/rules/rules.h"
#include "policy/base/files.h"

namespace gpuguard::diagnosis {
namespace {

bool is_file_too_short(const Facts& facts) {
  return contains(facts.libraries.loader_error, "file too short");
}

bool is_stub(const LibraryFile& file) { return contains(file.path, "/stubs/"); }

// Whether there are two versions to compare. On WSL and Jetson the two are numbered differently.
bool versions_differ(const Facts& facts) {
  const auto& libcuda = facts.libraries.libcuda;
  return is_driver_failing(facts) && !facts.kernel.is_wsl && !facts.kernel.is_tegra && libcuda &&
         libcuda->version && facts.kernel.driver && *libcuda->version != *facts.kernel.driver;
}

const LibraryFile* hosts_libcuda(const Facts& facts) {
  for (const LibraryFile& copy : facts.libraries.libcuda_copies) {
    if (copy.version && copy.version == facts.kernel.driver && copy.size != 0) return &copy;
  }
  return nullptr;
}

// A compat copy can be mounted anywhere, so it also shows by being the only part that differs.
bool is_compat(const Facts& facts) {
  const auto& nvml = facts.libraries.nvml;
  return contains(facts.libraries.libcuda->path, "compat") || (nvml && nvml->version == facts.kernel.driver);
}

std::string put_hosts_first(const Facts& facts) {
  const LibraryFile* host = hosts_libcuda(facts);
  if (host == nullptr)
    return "remove " + folder_of(facts.libraries.libcuda->path) +
           " from LD_LIBRARY_PATH and /etc/ld.so.conf.d";
  return "use the host's libcuda: LD_PRELOAD=$LD_PRELOAD:" + shell_word(host->path);
}

std::string both_versions(const Facts& facts) {
  return fmt::format("{} is version {}, but the kernel module is {}", facts.libraries.libcuda->path,
                     facts.libraries.libcuda->version->text, facts.kernel.driver->text);
}

Answer bad_setting(const Facts& facts) {
  if (facts.incident.setting_error.empty()) return {};
  return Verdict{kCertain, "gpuguard stops CUDA, since " + facts.incident.setting_error,
                 facts.incident.is_site_file_bad ? kMendSiteFile : "correct the variable, or unset it"};
}

Answer empty_libcuda(const Facts& facts) {
  if (facts.incident.stage != Stage::loading || !is_file_too_short(facts)) return {};
  return Verdict{kCertain, "the driver's library is an empty or cut file: " + facts.libraries.loader_error,
                 "rebuild the image with plain runc, and delete the empty driver files from it"};
}

Answer container_without_gpu(const Facts& facts) {
  const DeviceNode* control = node_at(facts, "/dev/nvidiactl");
  const bool lacks_library = facts.incident.stage == Stage::loading && !is_file_too_short(facts);
  const bool lacks_node = is_card_unreachable(facts) && control != nullptr && control->open_error == ENOENT;
  if (facts.process.container.empty() || !facts.kernel.driver || !(lacks_library || lacks_node)) return {};
  return Verdict{kCertain,
                 fmt::format("the host has driver {}, but this container ({}) was given no {}",
                             facts.kernel.driver->text, facts.process.container,
                             lacks_library ? "libcuda" : "/dev/nvidiactl"),
                 "start it with docker run --gpus all -e NVIDIA_DRIVER_CAPABILITIES=compute,utility, or with "
                 "apptainer --nv"};
}

Answer libcuda_missing(const Facts& facts) {
  const std::string& error = facts.libraries.loader_error;
  if (facts.incident.stage != Stage::loading || !contains(error, "No such file") ||
      container_without_gpu(facts))
    return {};
  const auto& copies = facts.libraries.libcuda_copies;
  if (const auto copy = std::ranges::find_if_not(copies, is_stub); copy != copies.end()) {
    return Verdict{
        kCertain,
        fmt::format("{} is not on the library path, though {} exists", facts.incident.missing_library,
                    copy->path),
        fmt::format("mkdir -p ~/lib && ln -s {} ~/lib/{} && export LD_LIBRARY_PATH=~/lib:$LD_LIBRARY_PATH",
                    shell_word(copy->path), shell_word(file_name(facts.incident.missing_library)))};
  }
  const bool has_no_card = facts.kernel.gpus && !has_nvidia_hardware(facts);
  return Verdict{
      kCertain,
      fmt::format("NVIDIA's driver is not installed: there is no {}{}", facts.incident.missing_library,
                  has_no_card ? ", and no NVIDIA card on the PCI bus" : ""),
      has_no_card
          ? "run on a machine that has an NVIDIA GPU and its driver"
          : "install it: sudo ubuntu-drivers install, or on Debian sudo apt install nvidia-driver libcuda1"};
}

Answer stub_libcuda(const Facts& facts) {
  const auto& libcuda = facts.libraries.libcuda;
  if (!libcuda || !(failed_with(facts, 34) ||
                    (is_stub(*libcuda) && (is_driver_failing(facts) || facts.incident.needed_cuda))))
    return {};
  return Verdict{
      kCertain, libcuda->path + " is the toolkit's stub, which is only for linking",
      "remove the stubs folder, and any link into it, from LD_LIBRARY_PATH, the RPATH and /etc/ld.so.conf.d"};
}

Answer wsl_linux_driver(const Facts& facts) {
  const auto& libcuda = facts.libraries.libcuda;
  if (!is_driver_failing(facts) || !facts.kernel.is_wsl || !libcuda || contains(libcuda->path, "/wsl/") ||
      is_stub(*libcuda))
    return {};
  // A container gets WSL's own library mounted elsewhere, with no version in its name.
  if (!libcuda->version && !facts.process.container.empty()) return {};
  return Verdict{
      libcuda->version.has_value(),
      fmt::format("this is WSL, but {} is a Linux driver's library", libcuda->path),
      "purge the NVIDIA driver packages inside WSL; until then, export LD_LIBRARY_PATH=/usr/lib/wsl/lib"};
}

Answer wsl_container(const Facts& facts) {
  const bool is_mapped = std::ranges::any_of(facts.libraries.mapped,
                                             [](const auto& path) { return contains(path, "libnvdxgdmal"); });
  if (!failed_with(facts, 500) || !facts.kernel.is_wsl || facts.process.container.empty() || is_mapped)
    return {};
  return Verdict{kLikely,
                 "this container on WSL was not given libnvdxgdmal.so.1, which drivers from 555 on need",
                 "upgrade to NVIDIA Container Toolkit 1.14.4 or Docker Desktop 4.31"};
}

Answer compat_on_geforce(const Facts& facts) {
  if (!versions_differ(facts) || !is_compat(facts) || facts.libraries.libcuda->version < facts.kernel.driver)
    return {};
  // A newer compat library is the supported way on data-centre cards.
  const bool is_geforce =
      std::ranges::any_of(facts.nvml.cards, [](const auto& card) { return contains(card.name, "GeForce"); });
  if (!failed_with(facts, 804) && !is_geforce) return {};
  return Verdict{failed_with(facts, 804),
                 both_versions(facts) + ", and this card does not support forward compatibility",
                 put_hosts_first(facts)};
}

Answer compat_older(const Facts& facts) {
  if (!versions_differ(facts) || !is_compat(facts) || facts.libraries.libcuda->version > facts.kernel.driver)
    return {};
  return Verdict{kCertain, both_versions(facts), put_hosts_first(facts)};
}

Answer version_skew(const Facts& facts) {
  const auto& nvml = facts.libraries.nvml;
  const bool is_libcuda_off = versions_differ(facts) && !is_compat(facts);
  if (!is_libcuda_off && !(is_driver_failing(facts) && facts.nvml.init_code == 18)) return {};
  const auto& installed = is_libcuda_off ? facts.libraries.libcuda->version
                          : nvml         ? nvml->version
                                         : std::nullopt;
  const auto& on_disk = facts.kernel.module_on_disk_version;
  const std::string evidence =
      is_libcuda_off ? both_versions(facts)
                     : fmt::format("NVML, version {}, does not match the kernel module, version {}",
                                   installed ? installed->text : "unknown",
                                   facts.kernel.driver ? facts.kernel.driver->text : "unknown");
  if (!on_disk || !installed)
    return Verdict{kCertain, evidence, "sudo reboot; if that does not help, reinstall the driver"};
  return Verdict{kCertain, evidence,
                 *on_disk == *installed ? "sudo reboot, which loads the new module"
                                        : "reinstall the driver: the module on disk is " + on_disk->text +
                                              ", so a reboot will not help"};
}

constexpr std::array kRules{Rule{"bad-setting", bad_setting},
                            Rule{"empty-libcuda", empty_libcuda},
                            Rule{"stub-libcuda", stub_libcuda},
                            Rule{"container-without-gpu", container_without_gpu},
                            Rule{"libcuda-missing", libcuda_missing},
                            Rule{"wsl-linux-driver-installed", wsl_linux_driver},
                            Rule{"wsl-container-missing-lib", wsl_container},
                            Rule{"compat-libcuda-on-geforce", compat_on_geforce},
                            Rule{"compat-libcuda-older-than-driver", compat_older},
                            Rule{"driver-version-skew", version_skew}};

}  // namespace

std::span<const Rule> libcuda_rules() { return kRules; }

}  // namespace gpuguard::diagnosis
