mod engine;
mod fixture;
mod parsing;
