#include "base/json.h"

#include <gtest/gtest.h>

namespace dapple {
namespace {

TEST(Json, KeepsValidUtf8) { EXPECT_EQ(escape_invalid_utf8("aé€😀"), "aé€😀"); }

TEST(Json, EscapesEachByteOfInvalidUtf8) {
  EXPECT_EQ(escape_invalid_utf8("\x80"), R"(\x80)");
  EXPECT_EQ(escape_invalid_utf8("\xe2\x82"), R"(\xe2\x82)") << "truncated";
  EXPECT_EQ(escape_invalid_utf8("\xc3z"), R"(\xc3z)") << "no continuation byte";
  EXPECT_EQ(escape_invalid_utf8("\xc0\xaf"), R"(\xc0\xaf)") << "overlong";
  EXPECT_EQ(escape_invalid_utf8("\xed\xa0\x80"), R"(\xed\xa0\x80)") << "surrogate";
  EXPECT_EQ(escape_invalid_utf8("\xef\xbf\xbe"), R"(\xef\xbf\xbe)") << "U+FFFE";
  EXPECT_EQ(escape_invalid_utf8("\xf4\x90\x80\x80"), R"(\xf4\x90\x80\x80)") << "above U+10FFFF";
}

TEST(Json, QuotesAnyBytes) {
  EXPECT_EQ(quote_json(""), R"("")");
  EXPECT_EQ(quote_json("\"\\\n\xff"), R"("\"\\\u000a\\xff")");
}

}  // namespace
}  // namespace dapple
