#include "policy/settings/site.h"

#include <gmock/gmock.h>

namespace gpuguard {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr Bytes kCard = 16 * kGiB;

TEST(Site, ReadsTheSameHoweverItIsSaved) {
  for (const char* text :
       {"GPUGUARD_LIMIT=8G", "GPUGUARD_LIMIT=8G\r\n", "\ufeffGPUGUARD_LIMIT=8G\n",
        "export GPUGUARD_LIMIT=\"8G\"\n",
        "# the lab's policy\n\n  GPUGUARD_LIMIT = '8 GiB'  # don't raise it\n", "limit=8G\r",
        "LIMIT\t=\t50%\r\rGROWTH=on\r", "# old\rLIMIT=8G\nGROWTH=on\n",
        "export GPUGUARD_EXEMPT=backup GPUGUARD_LIMIT=8G", "LIMIT=8 GiB JOB='a b=c' growth = on",
        "LIMIT=0=8G, 1=2G", "; LIMIT=1G\nLIMIT=8G ; for now", "LIMIT=8G;"}) {
    const Settings settings = parse_site(text).settings;
    EXPECT_THAT(settings.errors, IsEmpty()) << text;
    EXPECT_EQ(settings.site_limit.for_card({0, "", 0}, kCard), 8 * kGiB) << text;
    EXPECT_FALSE(settings.limit.is_set());
  }
}

TEST(Site, AnErrorNamesTheLine) {
  for (const auto& [line, cause] :
       {std::pair("GPUGUARD_LIMIT=8192", "8192M"), std::pair("GPUGUARD_LIMIT 8G", "KEY=VALUE"),
        std::pair("GPUGUARD_LIMT=8G", "did you mean GPUGUARD_LIMIT"), std::pair("GROWTH=off", "twice"),
        std::pair("LIMIT=", "no value"), std::pair("LIMIT=\"\" # 8G", "no value"),
        std::pair("LIMIT= JOB=x", "no value"), std::pair("JOB=x; LIMIT=8G", "line of its own"),
        std::pair("LIMIT=0=2G; 1=4G", "line of its own"),
        std::pair("LIMIT=0=2G ;GPU-ab12=4G", "line of its own"),
        std::pair("EXEMPT=ops,LIMIT=8G", "line of its own"),
        std::pair("EXEMPT=\"ops LIMIT=8G", "line of its own"), std::pair("EXEMPT=ops // not 1007", "comment"),
        std::pair("EXEMPT=ops (not 1007)", "comment"), std::pair("EXEMPT=ops#not 1007", "comment"),
        std::pair("EXEMPT=ops -- not 1007", "comment")}) {
    EXPECT_THAT(parse_site(std::string("GROWTH=on\r\n# comment\r\n") + line).settings.errors,
                ElementsAre(testing::AllOf(HasSubstr("/etc/gpuguard.conf, line 3: "), HasSubstr(cause))));
  }
  EXPECT_THAT(parse_site(std::string(kLargestSiteFile + 1, '#')).settings.errors,
              ElementsAre(HasSubstr("larger than 64 KiB")));
  EXPECT_THAT(parse_site(std::string("\xff\xfeL\0I\0", 6)).settings.errors, ElementsAre(HasSubstr("UTF-8")));
}

TEST(Site, ListsExemptUsers) {
  EXPECT_THAT(parse_site("EXEMPT=\"ops, 1007\"\nGPUGUARD_EXEMPT=backup render").exempt,
              ElementsAre("ops", "1007", "backup", "render"));
  for (const char* text :
       {"EXEMPT=backup ; not 1007 any more", "EXEMPT=backup; not 1007", "EXEMPT=backup LIMIT=8G"})
    EXPECT_THAT(parse_site(text).exempt, ElementsAre("backup")) << text;
}

TEST(Site, NumbersAreNvmlsAndAnUnknownOneGetsTheSmallestLimit) {
  const Limit limit = parse_site("LIMIT=0=8G,1=2G").settings.site_limit;
  EXPECT_EQ(limit.for_card({1, "", 0}, kCard), 8 * kGiB);
  EXPECT_EQ(limit.for_card({0, "", -1}, kCard), 2 * kGiB);
  EXPECT_EQ(parse_site("LIMIT=1G,0=8G").settings.site_limit.for_card({0, "", -1}, kCard), kGiB);
}

Bytes limit_from(std::vector<const char*> environment, int index) {
  environment.push_back(nullptr);
  const Settings settings = read_settings(environment.data());
  EXPECT_THAT(settings.errors, IsEmpty());
  return settings.limit.for_card({0, "", index}, kCard);
}

TEST(Schedulers, HamisAndKaisVariablesStandInForAnUnsetLimit) {
  EXPECT_EQ(limit_from({"CUDA_DEVICE_MEMORY_LIMIT=3000m"}, 0), 3000 * kMiB);
  EXPECT_EQ(limit_from({"CUDA_DEVICE_MEMORY_LIMIT=2g", "CUDA_DEVICE_MEMORY_LIMIT_1=1073741824"}, 1), kGiB);
  EXPECT_EQ(limit_from({"CUDA_DEVICE_MEMORY_LIMIT=2g", "CUDA_DEVICE_MEMORY_LIMIT_1=0m"}, 1), 2 * kGiB);
  EXPECT_EQ(limit_from({"GPU_PORTION=0.25"}, 0), 4 * kGiB);
  EXPECT_EQ(limit_from({"CUDA_DEVICE_MEMORY_LIMIT=1g", "GPU_PORTION=0.25"}, 0), kGiB);
  EXPECT_EQ(limit_from({"GPU_PORTION=junk", "GPUGUARD_LIMIT=8G"}, 0), 8 * kGiB);
  EXPECT_THAT(read_settings(std::array<const char*, 2>{"GPU_PORTION=0,5"}.data()).errors,
              ElementsAre(HasSubstr("GPU_PORTION")));
}

}  // namespace
}  // namespace gpuguard
