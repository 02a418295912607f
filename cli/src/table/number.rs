//! Whole numbers, as programs and spreadsheets write them.

/// `512.0` and `5.12E+02` are whole. `1.5E+09` and `1,024` are not taken: the first may have lost
/// digits, and the second is a little over one in half of the world.
pub fn parse(text: &str) -> Option<u64> {
    let Some((mantissa, exponent)) = text.split_once(['e', 'E']) else {
        let whole = [".0", ".00"].into_iter().find_map(|zeros| text.strip_suffix(zeros));
        return whole.unwrap_or(text).parse().ok();
    };
    let (units, decimals) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let (shifted, fraction) = decimals.split_at_checked(exponent.parse().ok()?)?;
    let is_whole = fraction.bytes().all(|digit| digit == b'0');
    format!("{units}{shifted}").parse().ok().filter(|_| is_whole)
}
