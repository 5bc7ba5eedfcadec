#include <gtest/gtest.h>

#include <format>

#include "address/ip.h"
#include "config/option_table.h"
#include "test/unit/device/expectations.h"
#include "test/unit/property.h"

namespace dapple {
namespace {

Configuration parse_valid(std::string_view data,
                          const std::vector<std::string_view>& variables = {}) {
  return parse_configuration(data, variables).value();
}

std::string get_source(const Configuration& configuration, std::string_view key) {
  for (const Setting& setting : configuration.settings) {
    if (setting.option->key == key) return setting.source;
  }
  return "no such option";
}

void check_property(const auto& property) { unit::holds_for_all(property, 300); }

TEST(OptionTable, EveryDefaultIsAValueThatItsOptionTakes) {
  for (const OptionSpec& option : get_option_table()) {
    Options options;
    EXPECT_TRUE(option.syntax.store(option.default_value, options)) << option.key;
  }
}

TEST(InstanceData, BlankMeansAutoWithOfasVerbsDefaults) {
  const Options options = parse_valid(" \t").options;
  EXPECT_EQ(options.selector, "auto");
  EXPECT_EQ(options.port, 0U);
  EXPECT_EQ(options.mode, DataMode::rc);
  EXPECT_TRUE(options.shm);
  EXPECT_FALSE(options.gid || options.ports || options.counters_at_close);
  EXPECT_EQ(options.log_level, log::Level::warn);
  EXPECT_EQ(std::tie(options.keepalive_seconds, options.connect_seconds, options.spin_microseconds),
            std::tuple(60U, 60U, 50U));
  EXPECT_EQ(std::tie(options.ack_timer, options.ack_retry, options.rnr_timer, options.rnr_retry,
                     options.max_inline, options.hop_limit),
            std::tuple(20U, 7U, 12U, 7U, 64U, 255U));
}

TEST(InstanceData, IgnoresWhitespaceAndCase) {
  for (const char* data :
       {"mlx5_0 2 mode=rud global_routing=on", "\tmlx5_0\t2\tMODE=Rud Global-Routing=YES ",
        "mlx5_0  02 mode = rud global_routing= 1\r"}) {
    const Options options = parse_valid(data).options;
    EXPECT_EQ(std::tie(options.selector, options.port, options.mode, options.global_routing),
              std::tuple("mlx5_0", 2U, DataMode::rud, true))
        << data;
  }
  EXPECT_EQ(parse_valid("AUTO shm=off").options.selector, "auto");
  EXPECT_EQ(parse_valid("shm=off").options.selector, "auto");
}

TEST(InstanceData, ReadsTheCompoundValues) {
  const Options options =
      parse_valid(
          "auto gid=0 ports=5000-5100 counters=30 pkey=0x8001 devices=a/1,b log_file=/Tmp/X")
          .options;
  EXPECT_EQ(options.gid, 0U);
  EXPECT_EQ(options.ports.value().low, 5000);
  EXPECT_EQ(options.ports.value().high, 5100);
  EXPECT_TRUE(options.counters_at_close);
  EXPECT_EQ(options.counters_seconds, 30U);
  EXPECT_EQ(options.pkey, 0x8001U);
  EXPECT_EQ(options.devices, "a/1:b");
  EXPECT_EQ(options.log_file, "/Tmp/X");
}

TEST(InstanceData, NamesTheWordThatItRejects) {
  const std::vector<std::pair<std::string, const char*>> cases{
      {"lo one", "\"one\" in dat.conf is not a port number"},
      {"lo 256", "\"256\""},
      {"lo -1", "\"-1\""},
      {"lo 0 1", "\"1\" in dat.conf is unexpected at this position"},
      {"shm=off lo", "\"lo\" in dat.conf is unexpected at this position"},
      {"lo 0 shmm=off", "did you mean shm?"},
      {"lo 0 colour=red", "dapple-info --options"},
      {"lo 0 shm=", "shm takes: on, off"},
      {"lo 0 mode=ud", "mode takes: rc, rud"},
      {"lo 0 shm=on shm=off", "shm is given twice"},
      {"lo 0 ack_retry=8", "0 to 7"},
      {"lo 0 spin=18446744073709551617", "0 to 1000000"},
      {"lo 0 ports=9-8", "LOW-HIGH"},
      {"lo 0 ports=1-65536", "LOW-HIGH"},
      {"lo 0 mtu=100", "256 to 65536"},
      {"auto devices=mlx5_0:1", "NAME[/PORT]"},
      {std::string(4097, 'x'), "the limit is 4096"}};
  for (const auto& [data, text] : cases) {
    EXPECT_TRUE(fails_with(parse_configuration(data, {}), invalid_setting_code, text)) << data;
  }
}

TEST(Environment, DappleVariablesOverrideOfasWhichOverrideTheEntry) {
  const auto result =
      parse_valid("lo 0 sl=1 ack_timer=1 hop_limit=1 shm=off",
                  {"DAPPLE_SL=3", "DAPL_IB_SL=2", "DAPL_ACK_TIMER=2", "DAPPLE_SHM="});
  const Options& options = result.options;
  EXPECT_EQ(std::tie(options.sl, options.ack_timer, options.hop_limit, options.shm),
            std::tuple(3U, 2U, 1U, false));
  EXPECT_EQ(get_source(result, "sl"), "DAPPLE_SL");
  EXPECT_EQ(get_source(result, "ack_timer"), "DAPL_ACK_TIMER");
  EXPECT_EQ(get_source(result, "hop_limit"), "dat.conf");
  EXPECT_EQ(get_source(result, "spin"), "default");
  EXPECT_TRUE(result.warnings.empty());
}

TEST(Environment, ClampsOfasNumbersWithAWarningButNeverAPartitionKey) {
  const auto result = parse_valid("lo", {"DAPL_ACK_RETRY=10", "DAPL_IB_MTU=100"});
  EXPECT_EQ(result.options.mtu, 256U);
  EXPECT_EQ(result.warnings.at(0), "DAPL_ACK_RETRY=10 is out of range (0 to 7); using 7");
  for (const char* variable : {"DAPL_IB_PKEY=0x18001", "DAPL_IB_SL=high", "DAPPLE_ACK_RETRY=10"}) {
    EXPECT_TRUE(fails_with(parse_configuration("lo", {variable}), invalid_setting_code, variable));
  }
}

TEST(Environment, WarnsOfMisspeltVariablesOnly) {
  const auto warnings = parse_valid("lo", {"DAPPLE_KEEP_ALIVE=1", "dapple_shm=off",
                                           "DAPPLE_TEST_ENTRY=x", "DAPPLED=1"})
                            .warnings;
  ASSERT_EQ(warnings.size(), 2U);
  EXPECT_TRUE(warnings[0].ends_with("did you mean DAPPLE_KEEPALIVE?"));
  EXPECT_TRUE(warnings[1].ends_with("did you mean DAPPLE_SHM?"));
}

TEST(Environment, NoNumberWraps) {
  check_property([](int8_t low, int8_t high) {
    const int64_t number = int64_t{high} * (int64_t{1} << 32) + low;
    const std::string text = std::to_string(number);
    const int64_t nearest = std::clamp<int64_t>(number, 0, 15);
    RC_ASSERT(int64_t{parse_valid("lo", {"DAPL_IB_SL=" + text}).options.sl} == nearest);
    RC_ASSERT(parse_configuration("lo sl=" + text, {}).has_value() == (nearest == number));
  });
}

TEST(InstanceData, AnyTextGivesOptionsOrAOneLineError) {
  check_property([](const std::string& selector, uint8_t option, const std::string& value) {
    const auto key = get_option_table()[option % get_option_table().size()].key;
    const auto result = parse_configuration(std::format("{} {}={}", selector, key, value), {});
    if (result) {
      RC_ASSERT(!result->options.selector.empty());
    } else {
      RC_ASSERT(result.error().code == invalid_setting_code);
      RC_ASSERT(result.error().message.find('\n') == std::string::npos);
    }
  });
}

TEST(IpText, ReadsWhatItWrites) {
  EXPECT_EQ(Ip::from_v4(0x0a000102).to_string(), "10.0.1.2");
  EXPECT_FALSE(Ip::parse("localhost"));
  check_property([](const std::array<uint8_t, 16>& bytes) {
    for (const Ip ip : {Ip{bytes}, Ip::from_v4(Ip{bytes}.v4())})
      RC_ASSERT(Ip::parse(ip.to_string()) == ip);
  });
}

}  // namespace
}  // namespace dapple
