#include "policy/settings/settings.h"

#include <gmock/gmock.h>

#include <random>

#include "policy/base/text.h"
#include "policy/settings/visible_devices.h"

namespace gpuguard {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr Bytes kCard = 16 * kGiB;

Settings read(const std::string& entry) {
  return read_settings(std::array<const char*, 2>{entry.c_str()}.data());
}

Bytes limit(const std::string& value, const CardName& card = {0, "GPU-3f2a0000-1111"}) {
  const Settings settings = read("GPUGUARD_LIMIT=" + value);
  EXPECT_THAT(settings.errors, IsEmpty()) << value;
  return settings.limit.for_card(card, kCard);
}

TEST(Limit, ReadsASizeHoweverItIsTyped) {
  for (const char* typed :
       {"8G",     "8g",       "8GB",        "8GiB",        "8gi",        "8 G",       " 8G ",
        "\"8G\"", "'8 GiB'",  "8G\r",       "\"8G\"\r",    "8192M",      "8.0G",      "8.G",
        "08G",    "8388608k", "8589934592", "8589934592B", "0.0078125T", "8\u00a0GB", "\u201c8G\u201d",
        "8G,",    "0.5",      ".5",         "50%",         "50 %",       "50.00%"}) {
    EXPECT_EQ(limit(typed), 8 * kGiB) << typed;
  }
}

TEST(Limit, IsExactAtTheEdges) {
  EXPECT_EQ(limit("1"), kCard);
  EXPECT_EQ(limit("100%"), kCard);
  EXPECT_EQ(limit("1T"), kCard);
  EXPECT_EQ(limit("18446744073709551615"), kCard);
  EXPECT_EQ(limit("1048576"), kMiB);
  EXPECT_EQ(limit("1.5G"), 1536 * kMiB);
  EXPECT_EQ(limit("0.3333333333333333333333333333333333333333"), kCard / 3);
  EXPECT_EQ(limit(""), kUnlimited);
  EXPECT_EQ(limit("\"\""), kUnlimited);
}

TEST(Limit, ListsNameCardsByOrdinalOrUuid) {
  EXPECT_EQ(limit("0=8G,1=2G", {1, "GPU-aa"}), 2 * kGiB);
  EXPECT_EQ(limit("0=8G", {1, "GPU-aa"}), kUnlimited);
  EXPECT_EQ(limit("25%,0=8G", {1, "GPU-aa"}), 4 * kGiB);
  EXPECT_EQ(limit("0.25, 0 = 8G"), 8 * kGiB);
  EXPECT_EQ(limit("0=1,0.25", {1, "GPU-aa"}), 4 * kGiB);
  EXPECT_EQ(limit("\"1=1G\",\"0=8G\""), 8 * kGiB);
  EXPECT_EQ(limit("gpu-3F2A0000-1=50%"), 8 * kGiB);
  EXPECT_EQ(limit("MIG-3f2a=50%"), 8 * kGiB);
  EXPECT_EQ(limit("GPU-3f2b=50%"), kUnlimited);
  EXPECT_EQ(limit("0=8G,GPU-3f=1G"), kGiB);
}

TEST(Limit, ABadValueNamesTheVariableTheValueTheCauseAndAnExample) {
  const std::vector<std::pair<std::string, std::string>> cases{{"8192", "8192M"},
                                                               {"8", "8G"},
                                                               {"1.5", "no unit"},
                                                               {"0,7", "comma"},
                                                               {"1,5G", "1.5G"},
                                                               {"0=0,5", "comma"},
                                                               {"8,192M", "comma"},
                                                               {"1,2=8G", "no value"},
                                                               {"0", "above 0"},
                                                               {"0G", "above 0"},
                                                               {"0=0%", "above 0"},
                                                               {"101%", "100%"},
                                                               {"-1", "negative"},
                                                               {"16777216T", "64 bits"},
                                                               {"18446744073709551616", "64 bits"},
                                                               {"0=8G,00=4G", "twice"},
                                                               {"GPU-ab=1G,gpu-AB=2G", "twice"},
                                                               {"8G,4G", "one entry"},
                                                               {"8X", "not a unit"},
                                                               {"8G 4G", "not a unit"},
                                                               {"1e9", "not a unit"},
                                                               {"half", "not a size"},
                                                               {"nan", "not a size"},
                                                               {"1.2.3G", "not a size"},
                                                               {"0=", "not a size"},
                                                               {"cuda:0=8G", "ordinal"},
                                                               {"GPU-=8G", "ordinal"},
                                                               {",", "no entry"},
                                                               {"0=8G;1=4G", "not a unit"}};
  for (const auto& [value, cause] : cases) {
    EXPECT_THAT(read("GPUGUARD_LIMIT=" + value).errors,
                ElementsAre(AllOf(HasSubstr("GPUGUARD_LIMIT=\"" + value), HasSubstr(cause),
                                  HasSubstr("GPUGUARD_LIMIT=8G"))));
  }
}

TEST(Limit, AHugeValueGetsAShortRefusal) {
  const auto errors = read("GPUGUARD_LIMIT=" + std::string(100'000, '1')).errors;
  ASSERT_THAT(errors, ElementsAre(HasSubstr("longer than 4096")));
  EXPECT_LT(errors[0].size(), 400U);
}

TEST(Limit, NoTextMeansNoLimitInSilence) {
  std::mt19937 random(1);
  constexpr std::string_view kAlphabet = "0019..,,==%GMi -\"";
  for (int round = 0; round < 50'000; ++round) {
    std::string value(1 + random() % 8, ' ');
    for (char& c : value) c = kAlphabet[random() % kAlphabet.size()];
    const Settings settings = read("GPUGUARD_LIMIT=" + value);
    ASSERT_TRUE(cleaned(value).empty() || settings.limit.is_set() == settings.errors.empty()) << value;
  }
}

TEST(Limit, WarnsOfEntriesThatFitNoCardOrSeveral) {
  const std::vector<CardName> cards{{0, "GPU-aa01"}, {1, "GPU-aa02"}};
  EXPECT_THAT(Limit::parse("1=1G,GPU-aa01=2G").mismatches(cards), IsEmpty());
  EXPECT_THAT(Limit::parse("2=1G,GPU-aa=2G").mismatches(cards),
              ElementsAre(HasSubstr("card 2"), HasSubstr("2 cards")));
}

TEST(Settings, SwitchesTakeTheUsualWords) {
  for (const std::string on : {"1", "true", "ON", "Yes\r", "'on'"})
    EXPECT_EQ(read("GPUGUARD_GROWTH=" + on).growth, Growth::on);
  for (const std::string off : {"0", "False", "off", "no", ""}) {
    EXPECT_EQ(read("GPUGUARD_GROWTH=" + off).growth, Growth::off);
    EXPECT_THAT(read("GPUGUARD_GROWTH=" + off).errors, IsEmpty());
  }
  EXPECT_EQ(read("GPUGUARD_GROWTH=Paged").growth, Growth::paged);
  EXPECT_THAT(read("GPUGUARD_GROWTH=maybe").errors, ElementsAre(HasSubstr("on, off, paged")));
  EXPECT_EQ(read("GPUGUARD_LOG_LEVEL=WARNING").log_level, LogLevel::warn);
}

TEST(Settings, AnUnknownNameGetsTheNearestKnownOne) {
  EXPECT_THAT(read("GPUGUARD_LIMT=8G").warnings, ElementsAre(HasSubstr("did you mean GPUGUARD_LIMIT?")));
  EXPECT_THAT(read("GPUGUARD_LOGLEVEL=info").warnings,
              ElementsAre(HasSubstr("did you mean GPUGUARD_LOG_LEVEL?")));
}

TEST(Settings, EveryExampleIsValid) {
  for (const Setting& setting : settings_table()) {
    EXPECT_THAT(read(std::string(setting.name) + "=" + std::string(setting.example)).errors, IsEmpty());
  }
}

TEST(Text, ControlCharactersAreEscaped) {
  EXPECT_EQ(printable("a\nb\x1b[2J\xc2\x9b\u00e9"), "a\\x0ab\\x1b[2J\\x9b\u00e9");
}

TEST(VisibleDevices, PredictsCudasNumbering) {
  EXPECT_EQ(predicted_ordinal(std::nullopt, 2, "GPU-aa"), 2);
  EXPECT_EQ(predicted_ordinal("3, 2", 2, "GPU-aa"), 1);
  EXPECT_EQ(predicted_ordinal("GPU-bb,GPU-aa", 0, "GPU-aa01"), 1);
  EXPECT_EQ(predicted_ordinal("0,-1,2", 2, "GPU-aa"), -1);
  EXPECT_EQ(predicted_ordinal("", 0, "GPU-aa"), -1);
}

}  // namespace
}  // namespace gpuguard
