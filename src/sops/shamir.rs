//! Shamir's secret sharing as sops does it: bytewise in GF(2^8) modulo 0x11b, with x as a share's last byte.

use zeroize::Zeroizing;

use super::cipher::random;
use crate::error::Result;

pub type Share = Zeroizing<Vec<u8>>;

/// Has no branch and no table, so its time does not depend on the secret.
fn multiply(a: u8, b: u8) -> u8 {
    (0..8).rev().fold(0, |product: u8, bit| {
        (product << 1) ^ ((product >> 7) * 0x1b) ^ (((b >> bit) & 1) * a)
    })
}

fn invert(a: u8) -> u8 {
    (0..253).fold(a, |power, _| multiply(power, a))
}

pub fn split(secret: &[u8], shares: usize, threshold: usize) -> Result<Vec<Share>> {
    let mut coefficients = Zeroizing::new(vec![0; secret.len() * (threshold - 1)]);
    random(&mut coefficients)?;
    let share = |x: u8| {
        let polynomials = secret.iter().zip(coefficients.chunks(threshold - 1));
        let values = polynomials.map(|(constant, rest)| {
            let coefficients = rest.iter().chain([constant]);
            coefficients.fold(0, |sum, c| multiply(sum, x) ^ c)
        });
        Zeroizing::new(values.chain([x]).collect())
    };
    Ok((1..=u8::MAX).take(shares).map(share).collect())
}

pub fn combine(shares: &[Share]) -> Share {
    let points = Vec::from_iter(shares.iter().filter_map(|share| share.split_last()));
    let length = points.first().map_or(0, |(_, values)| values.len());
    let mut secret = Zeroizing::new(vec![0; length]);
    for (x, values) in &points {
        let others = points.iter().filter(|(other, _)| other != x);
        let weight = others.fold(1, |weight, (other, _)| {
            multiply(weight, multiply(**other, invert(*other ^ *x)))
        });
        for (byte, value) in secret.iter_mut().zip(*values) {
            *byte ^= multiply(*value, weight);
        }
    }
    secret
}
