#include "policy/accounts/job.h"

#include <gmock/gmock.h>

#include "policy/accounts/chain.h"
#include "policy/base/text.h"
#include "policy/settings/duration.h"

namespace gpuguard {
namespace {

using namespace std::chrono_literals;

TEST(Duration, ReadsATimeHoweverItIsTyped) {
  for (const char* typed :
       {"90m", "90 min", "1.5h", "1h30m", "1 hour 30 minutes", "5400", "5400S", "'90m'\r"}) {
    EXPECT_EQ(parse_duration(typed), 90min) << typed;
  }
  for (const char* typed : {"-1m", "soon", "10 x", "1h30", "1,5h", "1:30", "9999999999999999999999999d"}) {
    EXPECT_THROW(parse_duration(typed), BadValue) << typed;
  }
}

using Words = std::vector<std::string>;

// A process, and what it works out from its parent's lineage.
class Started {
 public:
  Started(const Started* parent, Words arguments, int pid, int group, Words variables = {})
      : arguments_(std::move(arguments)),
        variables_(std::move(variables)),
        launch_{words_, environment_.data(), pid, 1, group, 77, 88, [](int) { return true; }},
        lineage_(
            descend(parent != nullptr ? Lineage::parse(parent->lineage_.marker()) : std::nullopt, launch_)) {}

  [[nodiscard]] const Lineage& lineage() const { return lineage_; }
  [[nodiscard]] Chain chain() const {
    Settings settings = read_settings(environment_.data());
    return {lineage_, launch_, settings};
  }
  [[nodiscard]] ledger::Key key() const { return chain().innermost_job().key; }

 private:
  static std::vector<char*> pointers_to(Words& words, std::size_t nulls) {
    std::vector<char*> pointers(words.size() + nulls);
    std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
    return pointers;
  }

  Words arguments_;
  Words variables_;
  std::vector<char*> words_ = pointers_to(arguments_, 0);
  std::vector<char*> environment_ = pointers_to(variables_, 1);
  Launch launch_;
  Lineage lineage_;
};

TEST(Job, ChildrenAndScriptsStayInTheTree) {
  const Started root(nullptr, {"/usr/bin/python", "train.py"}, 10, 10);
  EXPECT_EQ(root.chain().innermost_job().label, "python-10");
  for (const Words& command :
       std::vector<Words>{{"python"}, {"bash", "run.sh"}, {"sh", "-c", "x"}, {"bash", "-lic", "x"}}) {
    EXPECT_EQ(Started(&root, command, 11, 11).lineage(), root.lineage());
  }
}

TEST(Job, EachCommandAtAnInteractiveShellIsANewOne) {
  const Started editor(nullptr, {"code"}, 5, 5);
  for (const Words& command :
       std::vector<Words>{{"-bash"}, {"zsh", "-l"}, {"bash", "--rcfile", "rc"}, {"tmux", "new"}}) {
    const Started shell(&editor, command, 10, 10);
    const auto key = [&](int pid, int group) { return Started(&shell, {"python"}, pid, group).key(); };
    EXPECT_NE(key(11, 11), key(12, 12));
    EXPECT_EQ(key(11, 11), key(12, 11));
    EXPECT_NE(key(11, 10), key(12, 10));
  }
}

TEST(Job, ALimitIsTheSameHoweverItIsTyped) {
  const Started root(nullptr, {"sh", "x"}, 10, 10);
  const auto key = [&](const std::string& limit) {
    return Started(&root, {"python"}, 11, 10, {"GPUGUARD_LIMIT=" + limit}).key();
  };
  EXPECT_EQ(key("2G"), key(" 2048 MiB"));
  EXPECT_EQ(key("25%,GPU-3F=1G"), key("gpu-3f=1024M,0.25"));
  EXPECT_NE(key("2G"), key("2100M"));
}

TEST(Job, ANewJobHoldsItsChildrenUntilASchedulerMovesThem) {
  const Started root(nullptr, {"python"}, 10, 10,
                     {"GPUGUARD_TREE=new", "GPUGUARD_LIMIT=2G", "SLURM_JOB_ID=1"});
  const auto accounts = [&](const char* batch_job) {
    return Started(&root, {"python"}, 11, 10, {"GPUGUARD_LIMIT=8G", batch_job}).chain().accounts().size();
  };
  EXPECT_EQ(accounts("SLURM_JOB_ID=1"), 2U);
  EXPECT_EQ(accounts("SLURM_JOB_ID=2"), 1U);
}

TEST(Job, AMarkerCarriesAnyTextAndIsPlainItself) {
  const Started root(nullptr, {"a:b"}, 10, 10,
                     {"GPUGUARD_TREE=new", "GPUGUARD_JOB=%3a: $(x),\n\xff'", "CUDA_VISIBLE_DEVICES="});
  const std::string marker = root.lineage().marker();
  EXPECT_EQ(Lineage::parse(marker), root.lineage());
  EXPECT_EQ(marker.find_first_of(" ,$'\n"), std::string::npos);
  EXPECT_EQ(Lineage::parse(marker.substr(0, marker.size() - 1)), std::nullopt);
}

Bytes limit_in_child(const std::string& parents, const std::string& childs, const CardName& card) {
  const std::string limit = "GPUGUARD_LIMIT=0=4G,1=2G,8G";
  const Started parent(nullptr, {"python"}, 10, 10, {limit, parents});
  const Chain chain = Started(&parent, {"python"}, 11, 10, {limit, "CUDA_VISIBLE_DEVICES=" + childs}).chain();
  return chain.limit_of(chain.innermost_job(), card, 16 * kGiB);
}

TEST(Job, AListKeepsTheNumbersOfTheProcessThatWasGivenIt) {
  EXPECT_EQ(limit_in_child("", "1", {0, "GPU-bb"}), 2 * kGiB);
  EXPECT_EQ(limit_in_child("", "2", {0, "GPU-cc"}), 8 * kGiB);
  EXPECT_EQ(limit_in_child("CUDA_VISIBLE_DEVICES=5,3", "3,5", {1, "GPU-ff"}), 4 * kGiB);
  EXPECT_EQ(limit_in_child("CUDA_VISIBLE_DEVICES=GPU-aa,GPU-bb", "GPU-bb", {0, "GPU-bb"}), 2 * kGiB);
  // A card that the parent could not see goes by the child's ordinal, and one that cannot be placed gets the
  // least.
  EXPECT_EQ(limit_in_child("CUDA_VISIBLE_DEVICES=0", "2", {0, "GPU-cc"}), 4 * kGiB);
  EXPECT_EQ(limit_in_child("", "GPU-aa", {0, "GPU-aa"}), 2 * kGiB);
}

}  // namespace
}  // namespace gpuguard
