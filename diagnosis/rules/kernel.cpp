// The card, the kernel modules, and the state that NVML reports.
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "diagnosis/rules/rules.h"

namespace gpuguard::diagnosis {
namespace {

// PCI device ids rise with each generation.
constexpr unsigned kFirstTuring = 0x1e00;
constexpr unsigned kFirstBlackwell = 0x2900;

const PciGpu* gpu_where(const Facts& facts, auto test) {
  if (!facts.kernel.gpus) return nullptr;
  const auto found = std::ranges::find_if(*facts.kernel.gpus, test);
  return found != facts.kernel.gpus->end() ? &*found : nullptr;
}

bool lacks_module(const Facts& facts) {
  return is_card_unreachable(facts) && facts.kernel.is_nvidia_loaded == false && !facts.kernel.is_wsl &&
         !facts.kernel.is_tegra && gpu_where(facts, [](const PciGpu&) { return true; }) != nullptr;
}

Answer no_gpu(const Facts& facts) {
  if (facts.incident.stage != Stage::init || !is_card_unreachable(facts) || !facts.kernel.gpus ||
      has_nvidia_hardware(facts) || facts.kernel.is_wsl ||
      !(failed_with(facts, 100) || facts.incident.call.starts_with("nvml"))) {
    return {};
  }
  return Verdict{kCertain, "this machine has no NVIDIA card on its PCI bus",
                 "run on a machine that has one; on a cluster, ask for it (srun --gpus=1)"};
}

Answer off_bus(const Facts& facts) {
  const PciGpu* gpu = gpu_where(facts, [](const PciGpu& one) { return one.is_off_bus; });
  if (!is_driver_failing(facts) || (gpu == nullptr && card_where(facts, &NvmlCard::is_lost) == nullptr))
    return {};
  // One dead card among several may have nothing to do with this failure.
  const bool is_only_card =
      facts.nvml.cards.size() <= 1 && (!facts.kernel.gpus || facts.kernel.gpus->size() <= 1);
  return Verdict{is_only_card || failed_with(facts, 101) || failed_with(facts, 999),
                 gpu != nullptr ? "the card at " + gpu->address + " no longer answers on the PCI bus"
                                : "NVML reports a card as lost",
                 "power the machine off and on; if it recurs, check the card's seating, power and cooling"};
}

Answer other_driver(const Facts& facts) {
  const PciGpu* gpu =
      gpu_where(facts, [](const PciGpu& one) { return !one.driver.empty() && one.driver != "nvidia"; });
  if (!is_card_unreachable(facts) || gpu == nullptr || facts.kernel.is_tegra ||
      gpu_where(facts, [](const PciGpu& one) { return one.driver == "nvidia"; }) != nullptr) {
    return {};
  }
  return Verdict{
      kCertain, fmt::format("the card at {} is held by the driver {}", gpu->address, gpu->driver),
      gpu->driver == "vfio-pci"
          ? "it is reserved for a virtual machine: remove its id from the vfio-pci options and reboot"
          : "printf 'blacklist nouveau\\nblacklist nova_core\\n' | sudo tee "
            "/etc/modprobe.d/no-nouveau.conf && sudo update-initramfs -u && sudo reboot"};
}

Answer module_missing(const Facts& facts) {
  const Kernel& kernel = facts.kernel;
  if (!lacks_module(facts) || kernel.module_on_disk != "") return {};
  const auto others =
      fmt::format(", though there is one for {}", fmt::join(kernel.kernels_with_module, ", "));
  return Verdict{
      kCertain,
      "there is no nvidia module for kernel " + kernel.release +
          (kernel.kernels_with_module.empty() ? "" : others),
      "sudo apt install linux-headers-$(uname -r) && sudo dkms autoinstall && sudo modprobe nvidia"};
}

Answer wrong_flavour(const Facts& facts) {
  if (!is_card_unreachable(facts) || !facts.kernel.is_open_module) return {};
  const bool is_open = *facts.kernel.is_open_module;
  const auto is_supported = [&](const PciGpu& gpu) {
    return is_open ? gpu.device_id >= kFirstTuring : gpu.device_id < kFirstBlackwell;
  };
  const PciGpu* gpu = gpu_where(facts, [](const PciGpu& one) { return one.device_id != 0; });
  if (gpu == nullptr || gpu_where(facts, is_supported) != nullptr) return {};
  return Verdict{kCertain,
                 fmt::format("the {} kernel module does not support the card 10de:{:04x}, which is {}",
                             is_open ? "open" : "proprietary", gpu->device_id,
                             is_open ? "older than Turing" : "Blackwell or later"),
                 is_open ? "install the proprietary driver: sudo apt install nvidia-driver-580"
                         : "install the open driver: sudo apt install nvidia-open"};
}

Answer secure_boot(const Facts& facts) {
  if (!lacks_module(facts) || facts.kernel.module_on_disk.value_or("").empty() ||
      !facts.kernel.enforces_signatures)
    return {};
  return Verdict{kLikely,
                 *facts.kernel.module_on_disk + " is not loaded, and this kernel accepts only signed modules",
                 "enrol the signing key and reboot: sudo mokutil --import /var/lib/dkms/mok.pub (on Ubuntu, "
                 "/var/lib/shim-signed/mok/MOK.der)"};
}

Answer uvm_not_loaded(const Facts& facts) {
  const DeviceNode* uvm = node_at(facts, "/dev/nvidia-uvm");
  const DeviceNode* control = node_at(facts, "/dev/nvidiactl");
  const bool lacks_node =
      uvm != nullptr && uvm->open_error == ENOENT && control != nullptr && control->open_error == 0;
  const bool is_unloaded = facts.kernel.is_uvm_loaded == false;
  // The driver loads it on demand, so it is also missing after any earlier failure.
  if (!is_driver_failing(facts) || !failed_with(facts, 999) || facts.kernel.is_nvidia_loaded != true ||
      facts.kernel.is_tegra || !(is_unloaded || lacks_node)) {
    return {};
  }
  return Verdict{kCertain,
                 is_unloaded ? "nvidia is loaded but nvidia_uvm is not" : "/dev/nvidia-uvm is missing",
                 "on the host, run: sudo nvidia-modprobe -u -c=0"};
}

Answer ecc(const Facts& facts) {
  if (!failed_with(facts, 214)) return {};
  const NvmlCard* card = card_where(facts, &NvmlCard::has_uncorrected_errors);
  return Verdict{card != nullptr,
                 card != nullptr ? card->uuid + " has uncorrectable memory errors"
                                 : "the driver reports an uncorrectable memory error",
                 "sudo nvidia-smi --gpu-reset, or reboot; replace the card if it recurs"};
}

Answer fabric_manager(const Facts& facts) {
  const bool is_pending = card_where(facts, &NvmlCard::is_fabric_pending) != nullptr;
  if (!failed_with(facts, 802) || !(is_pending || facts.kernel.has_nvswitch)) return {};
  const bool is_surely_absent =
      facts.kernel.has_nvswitch && !facts.kernel.has_fabric_manager && facts.process.container.empty();
  return Verdict{is_pending || is_surely_absent,
                 is_surely_absent ? "this machine has NVSwitches, and nv-fabricmanager is not running"
                                  : "the NVLink fabric has not been set up by the fabric manager",
                 fmt::format("install the fabric manager of exactly the driver's version{}, then: sudo "
                             "systemctl enable --now nvidia-fabricmanager",
                             facts.kernel.driver ? " (" + facts.kernel.driver->text + ")" : "")};
}

Answer mig_without_instance(const Facts& facts) {
  const NvmlCard* card = card_where(facts, &NvmlCard::has_mig_without_instance);
  if (!is_driver_failing(facts) || card == nullptr) return {};
  return Verdict{std::ranges::all_of(facts.nvml.cards, &NvmlCard::has_mig_without_instance),
                 card->uuid + " is in MIG mode, and has no instance",
                 fmt::format("make one with nvidia-smi mig -cgi PROFILE -C, or: sudo nvidia-smi -i {} -mig 0",
                             shell_word(card->uuid))};
}

Answer exclusive_mode(const Facts& facts) {
  const NvmlCard* prohibited = card_where(facts, &NvmlCard::is_prohibited);
  const NvmlCard* card = prohibited != nullptr ? prohibited : card_where(facts, &NvmlCard::is_exclusive);
  if (!is_driver_failing(facts) || card == nullptr || !(failed_with(facts, 46) || failed_with(facts, 101)))
    return {};
  const auto holder = std::ranges::find_if(
      card->processes, [&](const ProcessUse& one) { return one.pid != facts.process.pid; });
  const bool is_held = holder != card->processes.end();
  return Verdict{
      card->is_prohibited || is_held,
      card->is_prohibited ? card->uuid + " is in prohibited compute mode"
                          : card->uuid + " allows one process at a time" +
                                (is_held ? fmt::format(", and pid {} has it", holder->pid) : ""),
      fmt::format("give each process its own GPU, or: sudo nvidia-smi -i {} -c 0", shell_word(card->uuid))};
}

Answer vgpu_unlicensed(const Facts& facts) {
  const NvmlCard* card = card_where(facts, &NvmlCard::is_unlicensed_vgpu);
  if (!is_driver_failing(facts) || card == nullptr) return {};
  return Verdict{failed_with(facts, 46) && !card->is_exclusive, card->name + " is a vGPU with no licence",
                 "check the token in /etc/nvidia/ClientConfigToken and the licence server, then: sudo "
                 "systemctl restart nvidia-gridd"};
}

Answer suspend(const Facts& facts) {
  const DeviceNode* uvm = node_at(facts, "/dev/nvidia-uvm");
  if (!is_driver_failing(facts) || !failed_with(facts, 999) || !facts.kernel.has_suspended ||
      facts.kernel.is_uvm_loaded != true ||
      !(facts.kernel.preserves_video_memory == false || (uvm != nullptr && uvm->open_error == EIO))) {
    return {};
  }
  return Verdict{kLikely, "this machine has been suspended, and nvidia_uvm does not always survive that",
                 "stop every CUDA program, then: sudo rmmod nvidia_uvm && sudo modprobe nvidia_uvm"};
}

Answer hmm_bug(const Facts& facts) {
  if (facts.incident.stage != Stage::init || !failed_with(facts, 3) || facts.incident.started_by_pid ||
      facts.nvml.cards.empty() || !facts.kernel.has_uvm_hmm_with_kaslr) {
    return {};
  }
  return Verdict{
      kLikely,
      "NVML works and this process was not forked, and nvidia_uvm has HMM on, which fails on some kernels",
      "echo 'options nvidia_uvm uvm_disable_hmm=1' | sudo tee /etc/modprobe.d/uvm.conf && sudo reboot"};
}

Answer stray_libcuda(const Facts& facts) {
  const auto& libcuda = facts.libraries.libcuda;
  if (!is_driver_failing(facts) || !(failed_with(facts, 100) || failed_with(facts, 803)) || !libcuda ||
      libcuda->version || !facts.kernel.driver || facts.kernel.is_tegra || facts.kernel.is_wsl) {
    return {};
  }
  return Verdict{
      kLikely,
      fmt::format("{} is a plain file with no version in its name, so it may not belong to kernel module {}",
                  libcuda->path, facts.kernel.driver->text),
      "move that copy away, or reinstall the driver"};
}

constexpr std::array kRules{Rule{"no-nvidia-gpu", no_gpu},
                            Rule{"gpu-off-bus", off_bus},
                            Rule{"other-driver-bound", other_driver},
                            Rule{"module-missing-for-kernel", module_missing},
                            Rule{"wrong-module-flavour", wrong_flavour},
                            Rule{"secure-boot-rejects-module", secure_boot},
                            Rule{"uvm-not-loaded", uvm_not_loaded},
                            Rule{"ecc-uncorrectable", ecc},
                            Rule{"fabric-manager-not-running", fabric_manager},
                            Rule{"mig-without-instance", mig_without_instance},
                            Rule{"exclusive-compute-mode", exclusive_mode},
                            Rule{"vgpu-unlicensed", vgpu_unlicensed}};

constexpr std::array kCircumstantial{Rule{"uvm-broken-after-suspend", suspend},
                                     Rule{"uvm-hmm-init-bug", hmm_bug},
                                     Rule{"libcuda-stray-copy", stray_libcuda}};

}  // namespace

std::span<const Rule> kernel_rules() { return kRules; }
std::span<const Rule> circumstantial_rules() { return kCircumstantial; }

}  // namespace gpuguard::diagnosis
