//! The OpenAPI 3.1 document, made from the calls' own types and comments.

use http::{Method, StatusCode};
use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use crate::api::{Call, Problem};

pub const PATH: &str = "/v1/openapi.json";

pub struct Document {
    paths: Value,
    schemas: SchemaGenerator,
}

impl Default for Document {
    fn default() -> Self {
        let settings = SchemaSettings::draft2020_12().with(|it| it.definitions_path = "/components/schemas".into());
        let itself = json!({
            "operationId": "GetOpenApi",
            "description": "Gives this document.",
            "security": [],
            "responses": { "200": { "description": "Success", "content": in_json(json!({ "type": "object" })) } },
        });
        Self { paths: json!({ PATH: { "get": itself } }), schemas: settings.into_generator() }
    }
}

impl Document {
    pub fn add_call<C: Call>(&mut self) {
        let content = in_json(self.schemas.subschema_for::<C::Answer>().into());
        self.add::<C>(StatusCode::OK, json!({ "description": "Success", "content": content }));
    }

    pub fn add_stream<C: Call>(&mut self, status: StatusCode) {
        self.add::<C>(status, json!({ "description": "A stream of bytes" }));
    }

    pub fn finish(mut self) -> Value {
        json!({
            "openapi": "3.1.0",
            "info": { "title": "Cloister verifier", "version": env!("CARGO_PKG_VERSION") },
            "paths": self.paths,
            "components": {
                "schemas": self.schemas.take_definitions(true),
                "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } },
            },
        })
    }

    fn add<C: Call>(&mut self, status: StatusCode, success: Value) {
        let request = Value::from(C::json_schema(&mut self.schemas));
        let problem = in_json(self.schemas.subschema_for::<Problem>().into());
        let mut operation = json!({
            "operationId": C::schema_name(),
            "description": request["description"],
            // Any one of these roles will do.
            "security": C::ROLES.iter().map(|role| json!({ "token": [role] })).collect::<Value>(),
            "responses": { status.as_str(): success, "default": { "description": "A refusal", "content": problem } },
        });
        if C::METHOD == Method::GET {
            let required =
                |name: &str| request["required"].as_array().is_some_and(|names| names.contains(&name.into()));
            let fields = request["properties"].as_object().into_iter().flatten();
            operation["parameters"] = fields
                .map(|(name, schema)| json!({ "name": name, "in": "query", "required": required(name), "schema": schema }))
                .collect();
        } else {
            let description = format!("At most {} KiB.", C::MAX_BYTES >> 10);
            operation["requestBody"] =
                json!({ "required": true, "description": description, "content": in_json(request) });
        }
        self.paths[C::PATH][C::METHOD.as_str().to_ascii_lowercase()] = operation;
    }
}

fn in_json(schema: Value) -> Value {
    json!({ "application/json": { "schema": schema } })
}
