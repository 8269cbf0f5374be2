// How numbers, sizes and times read.

const TWO_DIGITS = { maximumSignificantDigits: 2 };

export const whole = (number) => Math.round(number).toLocaleString("en-US");
export const rate = (number) => (number < 10 ? number.toLocaleString("en-US", TWO_DIGITS) : whole(number));
export const percent = (share) => `${Math.round(100 * share)}%`;
export const counted = (number, noun, nouns = `${noun}s`) => `${whole(number)} ${number === 1 ? noun : nouns}`;
export const moment = (iso) => new Date(iso).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

export function bytes(number) {
  return number < 2 ** 30 ? `${whole(number / 2 ** 20)} MiB` : `${(number / 2 ** 30).toFixed(1)} GiB`;
}

export function shortened(text, length) {
  const letters = [...text];
  return letters.length > length ? `${letters.slice(0, length - 1).join("")}…` : text;
}
