mod health;
mod parsers;
