// Device nodes, sandboxes and MPS.
#include <array>

#include "diagnosis/rules/rules.h"

namespace gpuguard::diagnosis {
namespace {

// Schedulers hide single cards by denying their nodes, so those count only if all of them are denied.
const DeviceNode* denied_with(const Facts& facts, int error) {
  if (!is_driver_failing(facts)) return nullptr;
  const DeviceNode* denied_card = nullptr;
  bool is_any_card_open = false;
  for (const DeviceNode& node : facts.kernel.nodes) {
    const bool is_card = (node.path.starts_with("/dev/nvidia") && all_digits(node.path.substr(11))) ||
                         node.path.starts_with("/dev/dri/");
    if (node.open_error == error && !is_card) return &node;
    if (node.open_error == error) denied_card = &node;
    is_any_card_open = is_any_card_open || (is_card && node.open_error == 0);
  }
  return is_any_card_open ? nullptr : denied_card;
}

std::string permission_evidence(const DeviceNode& node) {
  return fmt::format("you may not open {} (mode {:04o}, group {})", node.path, node.mode, node.group);
}

Answer node_permission(const Facts& facts) {
  const DeviceNode* node = facts.kernel.is_tegra ? nullptr : denied_with(facts, EACCES);
  if (node == nullptr) return {};
  if (node->group == 0) return Verdict{kCertain, permission_evidence(*node), "sudo chmod a+rw /dev/nvidia*"};
  return Verdict{kCertain, permission_evidence(*node),
                 facts.process.container.empty()
                     ? fmt::format("sudo usermod -aG {} $USER, and log in again", node->group)
                     : fmt::format("start the container with --group-add {}", node->group)};
}

Answer jetson_group(const Facts& facts) {
  const DeviceNode* node = facts.kernel.is_tegra ? denied_with(facts, EACCES) : nullptr;
  if (node == nullptr) return {};
  return Verdict{kCertain, permission_evidence(*node),
                 "sudo usermod -aG video,render $USER, and log in again"};
}

Answer cgroup_revoked(const Facts& facts) {
  const DeviceNode* node = denied_with(facts, EPERM);
  if (node == nullptr) return {};
  return Verdict{!facts.process.container.empty(), "a device cgroup forbids opening " + node->path,
                 "recreate the container, and on the host run: sudo nvidia-ctk system "
                 "create-dev-char-symlinks --create-all; "
                 "under a scheduler, ask it for a GPU"};
}

Answer uvm_wrong_major(const Facts& facts) {
  const DeviceNode* uvm = node_at(facts, "/dev/nvidia-uvm");
  if (!is_driver_failing(facts) || uvm == nullptr || !uvm->major || !facts.kernel.uvm_major ||
      uvm->major == facts.kernel.uvm_major)
    return {};
  return Verdict{kCertain,
                 fmt::format("/dev/nvidia-uvm has major number {}, but the module has {}", *uvm->major,
                             *facts.kernel.uvm_major),
                 "on the host, run: sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml; then "
                 "recreate the container"};
}

Answer sandbox(const Facts& facts) {
  const std::string& blocked = facts.process.blocked_operation;
  if (!failed_with(facts, 304) || (blocked.empty() && !facts.process.has_seccomp)) return {};
  return Verdict{!blocked.empty(),
                 blocked.empty() ? "a system call failed, and this process has a seccomp filter"
                                 : "a sandbox forbids " + blocked,
                 "allow it in the sandbox's policy; strace -f -Z shows the call"};
}

Answer mps(const Facts& facts) {
  if (!failed_with(facts, 805)) return {};
  const std::string* chosen = variable(facts, "CUDA_MPS_PIPE_DIRECTORY");
  const std::string folder = chosen != nullptr ? *chosen : "/tmp/nvidia-mps";
  return Verdict{!facts.process.has_mps_socket,
                 facts.process.has_mps_socket
                     ? "the MPS daemon behind " + folder + " did not accept this process"
                     : folder + " has no MPS control socket that you can use",
                 "share that folder, the user and the IPC namespace (--ipc=host) with the daemon, or start "
                 "one: nvidia-cuda-mps-control -d"};
}

constexpr std::array kRules{
    Rule{"device-node-permission", node_permission},  Rule{"jetson-group-permission", jetson_group},
    Rule{"container-cgroup-revoked", cgroup_revoked}, Rule{"uvm-wrong-major", uvm_wrong_major},
    Rule{"sandbox-blocks-syscall", sandbox},          Rule{"mps-unreachable", mps}};

}  // namespace

std::span<const Rule> access_rules() { return kRules; }

}  // namespace gpuguard::diagnosis
