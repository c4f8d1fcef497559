// Ledgers as the commands see them. They are read and not mapped: root reads files that other users control.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "policy/ledger/format.h"

namespace gpuguard::ledger {

struct Holder {
  int pid;
  std::string name;
  Bytes used;
};

// One job on one card.
struct Account {
  unsigned uid = 0;
  std::string file;
  std::string job;
  std::string uuid;
  int ordinal = 0;
  Bytes total = 0;
  Bytes limit = kUnlimited;
  Bytes used = 0;
  Bytes peak = 0;
  std::uint64_t refusals = 0;
  Bytes refused_bytes = 0;
  Admission admission = Admission::none;
  std::vector<Holder> holders;  // the live processes, largest first
};

// Nothing if the ledger is missing, damaged or finished.
std::optional<Account> read_account(const std::string& base, unsigned uid, const std::string& file);

// Finished ledgers are removed on the way.
std::vector<Account> read_accounts(const std::string& base, unsigned uid);

// Throws std::runtime_error.
void change_limit(const std::string& base, const Account& account, Bytes limit);

}  // namespace gpuguard::ledger
