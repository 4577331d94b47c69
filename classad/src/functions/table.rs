//! The table of built-in functions: name, arity, dependencies, evaluation strategy and implementation.

use std::cmp::Ordering;

use super::Body::{Eager, Lazy, Strict, UndefinedFirst};
use super::Nature::{Clock, Host, Pure, Random, Reflective};
use super::numbers::Aggregation::{Average, Max, Min, Sum};
use super::string_lists::Case::{Insensitive, Sensitive};
use super::{Builtin, convert, jobs, lists, numbers, patterns, reflection, string_lists, strings, times, user_map};
use crate::BinaryOp;
use crate::eval::Operand::{self, Bool, Int};
use crate::name::compare_folded;
use crate::time::DAY;

const UNBOUNDED: usize = usize::MAX;

macro_rules! builtins {
    ($($name:literal $arity:expr, $nature:ident, $body:expr;)+) => {
        pub(super) static BUILTINS: &[Builtin] =
            &[$(Builtin { name: $name, arity: $arity, nature: $nature, body: $body }),+];
    };
}

builtins! {
    "isUndefined" 1..=1, Pure, Eager(|_, args| Ok(Bool(args[0].is_undefined())));
    "isError"     1..=1, Pure, Eager(|_, args| Ok(Bool(matches!(args[0], Operand::Error))));
    "isString"    1..=1, Pure, Eager(|_, args| Ok(Bool(matches!(args[0], Operand::String(_)))));
    "isInteger"   1..=1, Pure, Eager(|_, args| Ok(Bool(matches!(args[0], Int(_)))));
    "isReal"      1..=1, Pure, Eager(|_, args| Ok(Bool(matches!(args[0], Operand::Real(_)))));
    "isBoolean"   1..=1, Pure, Eager(|_, args| Ok(Bool(matches!(args[0], Bool(_)))));
    "isList"      1..=1, Pure, Eager(|_, args| Ok(Bool(args[0].list().is_ok())));
    "isClassAd"   1..=1, Pure, Eager(|_, args| Ok(Bool(matches!(args[0], Operand::Ad(_)))));
    "isAbsTime"   1..=1, Pure, Eager(|_, args| Ok(Bool(matches!(args[0], Operand::AbsTime(..)))));
    "isRelTime"   1..=1, Pure, Eager(|_, args| Ok(Bool(matches!(args[0], Operand::RelTime(_)))));
    "int"         1..=1, Pure, Strict(|_, args| convert::to_int(args[0], f64::trunc).map(Int));
    "real"        1..=1, Pure, Strict(|_, args| convert::to_real(args[0]).map(Operand::Real));
    "bool"        1..=1, Pure, Strict(|_, args| convert::to_bool(args[0]).map(Bool));
    "string"      1..=1, Pure, Strict(strings::concatenate);

    "ifThenElse"        3..=3, Pure,       Lazy(|ev, args, frame_id| {
        Ok(ev.evaluate_conditional(&args[0], &args[1], &args[2], frame_id))
    });
    "debug"             1..=1, Host,       Lazy(reflection::debug);
    "eval"              1..=1, Reflective, Lazy(reflection::eval);
    "unparse"           1..=1, Reflective, Lazy(reflection::unparse);
    "unresolved"        1..=2, Reflective, Lazy(reflection::unresolved);
    "evalInEachContext" 2..=2, Reflective, Lazy(reflection::eval_in_each_context);
    "countMatches"      2..=2, Reflective, Lazy(reflection::count_matches);

    "floor"    1..=1, Pure,   Eager(|_, args| convert::to_int(args[0], f64::floor).map(Int));
    "ceiling"  1..=1, Pure,   Eager(|_, args| convert::to_int(args[0], f64::ceil).map(Int));
    "ceil"     1..=1, Pure,   Eager(|_, args| convert::to_int(args[0], f64::ceil).map(Int));
    "round"    1..=1, Pure,   Eager(|_, args| convert::to_int(args[0], f64::round_ties_even).map(Int));
    "pow"      2..=2, Pure,   Eager(|_, args| numbers::power(args[0], args[1]));
    "quantize" 2..=2, Pure,   Eager(|ev, args| numbers::quantize(ev, args[0], args[1]));
    "random"   0..=1, Random, Eager(numbers::random);

    "size"            1..=1, Pure, Strict(|ev, args| lists::size(ev, args[0]));
    "sum"             1..=1, Pure, Strict(|ev, args| lists::aggregate(ev, args[0], Sum));
    "avg"             1..=1, Pure, Strict(|ev, args| lists::aggregate(ev, args[0], Average));
    "min"             1..=1, Pure, Strict(|ev, args| lists::aggregate(ev, args[0], Min));
    "max"             1..=1, Pure, Strict(|ev, args| lists::aggregate(ev, args[0], Max));
    "member"          2..=2, Pure, UndefinedFirst(|ev, args| lists::member(ev, args[0], args[1], BinaryOp::Equal));
    "identicalMember" 2..=2, Pure, Eager(|ev, args| lists::member(ev, args[0], args[1], BinaryOp::Is));
    "anyCompare"      3..=3, Pure, Eager(|ev, args| lists::compare_until(ev, args, true));
    "allCompare"      3..=3, Pure, Eager(|ev, args| lists::compare_until(ev, args, false));

    "strcat"        0..=UNBOUNDED, Pure, Eager(strings::concatenate);
    "join"          0..=UNBOUNDED, Pure, Eager(strings::join);
    "toUpper"       1..=1,   Pure, Strict(|ev, args| strings::convert_case(ev, args[0], <[u8]>::to_ascii_uppercase));
    "toLower"       1..=1,   Pure, Strict(|ev, args| strings::convert_case(ev, args[0], <[u8]>::to_ascii_lowercase));
    "substr"        2..=3,   Pure, UndefinedFirst(strings::substring);
    "strcmp"        2..=2,   Pure, UndefinedFirst(|ev, args| strings::compare(ev, args, Ord::cmp));
    "stricmp"       2..=2,   Pure, UndefinedFirst(|ev, args| strings::compare(ev, args, compare_folded));
    "split"         1..=2,   Pure, Eager(strings::split);
    "splitUserName" 1..=1,   Pure, Eager(|ev, args| strings::split_at_sign(ev, args[0], |user| [user, b""]));
    "splitSlotName" 1..=1,   Pure, Eager(|ev, args| strings::split_at_sign(ev, args[0], |host| [b"", host]));
    "interval"      1..=1,   Pure, Eager(|ev, args| times::interval(ev, args[0]));

    "versioncmp"       2..=2, Pure, UndefinedFirst(|ev, args| strings::compare(ev, args, strings::compare_versions));
    "versionGT"        2..=2, Pure, UndefinedFirst(|ev, args| strings::test_version_order(ev, args, Ordering::is_gt));
    "versionGE"        2..=2, Pure, UndefinedFirst(|ev, args| strings::test_version_order(ev, args, Ordering::is_ge));
    "versionLT"        2..=2, Pure, UndefinedFirst(|ev, args| strings::test_version_order(ev, args, Ordering::is_lt));
    "versionLE"        2..=2, Pure, UndefinedFirst(|ev, args| strings::test_version_order(ev, args, Ordering::is_le));
    "versionEQ"        2..=2, Pure, UndefinedFirst(|ev, args| strings::test_version_order(ev, args, Ordering::is_eq));
    "version_in_range" 3..=3, Pure, Eager(strings::version_in_range);

    "stringListSize"          1..=2, Pure, Eager(|_, args| string_lists::size(args));
    "stringListSum"           1..=2, Pure, Eager(|_, args| string_lists::aggregate(args, Sum));
    "stringListAvg"           1..=2, Pure, Eager(|_, args| string_lists::aggregate(args, Average));
    "stringListMin"           1..=2, Pure, Eager(|_, args| string_lists::aggregate(args, Min));
    "stringListMax"           1..=2, Pure, Eager(|_, args| string_lists::aggregate(args, Max));
    "stringListMember"        2..=3, Pure, Eager(|_, args| string_lists::member(args, Sensitive));
    "stringListIMember"       2..=3, Pure, Eager(|_, args| string_lists::member(args, Insensitive));
    "stringListSubsetMatch"   2..=3, Pure, Eager(|_, args| string_lists::subset(args, Sensitive));
    "stringListISubsetMatch"  2..=3, Pure, Eager(|_, args| string_lists::subset(args, Insensitive));
    "stringListsIntersect"    2..=3, Pure, Strict(|_, args| string_lists::intersect(args));
    "stringList_regexpMember" 2..=4, Pure, Eager(string_lists::any_matches);

    "regexp"       2..=3, Pure, Strict(patterns::matches);
    "regexpMember" 2..=3, Pure, Strict(patterns::any_matches);
    "regexps"      3..=4, Pure, Strict(|ev, args| patterns::substitute(ev, args, b""));
    "replace"      3..=4, Pure, Strict(|ev, args| patterns::substitute(ev, args, b"f"));
    "replaceAll"   3..=4, Pure, Strict(|ev, args| patterns::substitute(ev, args, b"fg"));

    "time"           0..=0, Clock, Eager(|ev, _| ev.now().map(Int));
    "currentTime"    0..=0, Clock, Eager(times::absolute);
    "dayTime"        0..=0, Clock, Eager(|ev, _| times::get_current_time_part(ev, |utc, offset| (utc + offset).rem_euclid(DAY)));
    "timeZoneOffset" 0..=0, Clock, Eager(|ev, _| times::get_current_time_part(ev, |_, offset| offset));
    "absTime"        0..=2, Clock, Eager(times::absolute);
    "relTime"        1..=1, Pure,  Strict(|_, args| times::relative(args[0]));
    "splitTime"      1..=1, Pure,  Strict(|ev, args| times::split(ev, args[0]));
    "formatTime"     0..=2, Clock, Eager(times::format);
    "getYear"        1..=1, Pure,  Eager(|_, args| times::get_calendar_field(args[0], |at| at.year()));
    "getMonth"       1..=1, Pure,  Eager(|_, args| times::get_calendar_field(args[0], |at| at.month()));
    "getDayOfYear"   1..=1, Pure,  Eager(|_, args| times::get_calendar_field(args[0], |at| at.day_of_year() - 1));
    "getDayOfMonth"  1..=1, Pure,  Eager(|_, args| times::get_calendar_field(args[0], |at| at.day()));
    "getDayOfWeek"   1..=1, Pure,  Eager(|_, args| times::get_calendar_field(args[0], |at| at.weekday().to_sunday_zero_offset()));
    "getDays"        1..=1, Pure,  Eager(|_, args| times::get_days(args[0]));
    "getHours"       1..=1, Pure,  Eager(|_, args| times::get_clock_field(args[0], 3600, 24));
    "getMinutes"     1..=1, Pure,  Eager(|_, args| times::get_clock_field(args[0], 60, 60));
    "getSeconds"     1..=1, Pure,  Eager(|_, args| times::get_clock_field(args[0], 1, 60));

    "argsToList"       1..=2,   Pure, Eager(jobs::arguments_to_list);
    "listToArgs"       1..=2,   Pure, Eager(jobs::list_to_arguments);
    "envV1ToV2"        1..=1,   Pure, Strict(|ev, args| jobs::upgrade_environment(ev, args[0]));
    "mergeEnvironment" 0..=UNBOUNDED, Pure, Eager(jobs::merge_environment);
    "userHome"         1..=2,   Host, Eager(jobs::user_home);
    "userMap"          2..=4,   Host, Eager(user_map::user_map);
}
